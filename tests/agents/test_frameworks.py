"""The OpenAI Agents SDK and LangChain, given only a URL, a key and a model name."""

import asyncio

import agents
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tests.support.agents import KEY, call, replying


class Answer(pydantic.BaseModel):
    value: int


def double(n: int) -> int:
    """Doubles a number."""
    return 2 * n


def calling(name):
    """Calls the tool, and then answers with what the tool gave."""

    def reply(prompt):
        _, called, result = prompt.rpartition("<|im_start|>tool\n")
        value = result.partition("<")[0]
        return f'{{"value": {value}}}' if called else f"<think>Hm.</think>{call(name, n=21)}"

    return reply


@pytest.fixture
def run(server):
    """Runs an agent as the recipe does, streamed or not, and gives its final output."""
    agents.set_tracing_disabled(True)

    async def running(agent, streamed):
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            config = agents.RunConfig(model=agents.OpenAIResponsesModel("org/wide", client))
            if not streamed:
                return (
                    await agents.Runner.run(agent, "Double 21.", run_config=config)
                ).final_output
            result = agents.Runner.run_streamed(agent, "Double 21.", run_config=config)
            assert [event async for event in result.stream_events()]
            return result.final_output

    return lambda agent, streamed: asyncio.run(running(agent, streamed))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", ["double", "maths.double"])
def test_an_agent_calls_a_tool_and_gives_a_typed_answer(server, run, name, streamed):
    tools = [agents.function_tool(double)]
    if "." in name:
        tools = agents.tool_namespace(name="maths", description="Arithmetic.", tools=tools)
        tools += [agents.ToolSearchTool(), agents.WebSearchTool()]
    agent = agents.Agent(name="Doubler", instructions="Use it.", tools=tools, output_type=Answer)
    with replying(server.stages, calling(name)):
        assert run(agent, streamed) == Answer(value=42)


def test_an_agent_hands_off_to_one_whose_tool_gives_an_image(server, run):
    @agents.function_tool
    def screenshot() -> agents.ToolOutputImage:
        return agents.ToolOutputImage(image_url="data:image/png;base64,QUJD")

    viewer = agents.Agent(name="viewer", tools=[screenshot])
    replies = iter([call("transfer_to_viewer"), call("screenshot"), "I cannot see it."])
    with replying(server.stages, lambda prompt: next(replies)) as prompts:
        assert run(agents.Agent(name="first", handoffs=[viewer]), True) == "I cannot see it."
    assert "[image omitted" in prompts[-1]


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_calls_a_tool_and_replays_the_turn(server, use_responses_api):
    address = {"base_url": f"{server.url}/v1", "api_key": KEY, "model": "org/wide"}
    model = ChatOpenAI(**address, use_responses_api=use_responses_api).bind_tools([tool(double)])
    messages = [HumanMessage("Double 21.")]
    with replying(server.stages, calling("double")):
        first, *rest = model.stream(messages)
        messages.append(sum(rest, first))
        messages += map(tool(double).invoke, messages[-1].tool_calls)
        assert model.invoke(messages).text == '{"value": 42}'
