"""Answers a question from documents: embed, rerank and chat, all on one octavo server."""

import sys

import httpx

DOCUMENTS = [
    "The night bus leaves from the harbour at 23:40.",
    "The museum is closed on Mondays.",
    "The harbour market sells fish until noon.",
]
QUESTION = "On which day is the museum closed?"
server = httpx.Client(base_url=sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000", timeout=60)


def post(path, **body):
    return server.post(path, json=body).raise_for_status().json()


embedded = post("/v1/embeddings", input=[QUESTION, *DOCUMENTS])["data"]
query, *vectors = (each["embedding"] for each in embedded)
similarity = [sum(a * b for a, b in zip(query, each, strict=True)) for each in vectors]
nearest = [text for _, text in sorted(zip(similarity, DOCUMENTS, strict=True))[-2:]]
(best,) = post("/v1/rerank", query=QUESTION, documents=nearest, top_n=1)["results"]
messages = [{"role": "user", "content": f"{nearest[best['index']]}\n\n{QUESTION}"}]
answer = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=30)
print(answer["choices"][0]["message"]["content"])
