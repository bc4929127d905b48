"""The page's Markdown renders what models write, and keeps every character of code and maths."""

import random
import re
from importlib import resources
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.browser import ask, finished
from tests.support.observability import needs
from tests.support.scripted_page import ScriptedServer

pytestmark = needs("chromium")

# Gives, for each list of texts, what a view that was shown them in turn holds at the end.
RENDER = """async (streams) => {
    const { Markdown } = await import("./markdown/markdown.js");
    return streams.map((texts) => {
        const view = new Markdown();
        for (const text of texts) view.show(text);
        const exact = view.node.innerHTML;
        for (const button of view.node.querySelectorAll("button")) button.remove();
        return { exact, html: view.node.innerHTML, text: view.node.textContent };
    });
}"""

VERBATIM = r"""
x**2 + y**2
(a+b)**2 + (c+d)**2
x**-1 + y**-1
a*b*c
2 * 3 * 4
2*(a+b)*(c+d)
2 ** 3 ** 2
snake_case_name and _private_name_
__init__
__init__.py and __main__.py
if __name__ == "__main__":
obj.__dict__ or __FILE__
f(*args, **kwargs)
*args/**kwargs
f(**a) and g(**b)
int *p = (T*) q
char **argv, **env
(*p)*(*q)
x *= 2; y *= 3
*.py or *.js or *.*
src/**/*.js and test/**/*.js
**/build/**
/* a comment */
.*foo.*
COUNT(*) and SUM(*)
"*" or "*"
for _, x in f(_, y)
C:\Users\me\_build\*.txt
\\server\share\.git
dir\*.txt
\d+\.\d+ and \$ and \{
\(a_i * b_j\) and \(*c*\)
\[ \sum_{i} x_i \\ y_j \]
$a_1 *b* c_2$
$$ \{x\} _a_ \, *b* $$
List<T> and Map<K, List<V>> &amp;
a[i](x) and b[j][k]
#include <stdio.h>
#!/bin/sh
>>> 1 + 1
>= 5
~5 or ~/a and ~/b
007. Bond
""".strip().split("\n")
VERBATIM += ["$$\na\n- b\n+ c\n$$", "\\[\nx\n- y\n\\]", "\\[\nstill\n- open"]


def code(text, language=""):
    return f"<figure><figcaption>{language}</figcaption><pre><code>{text}</code></pre></figure>"


RENDERED = {
    "**a** *b* _c_ __d e__ ~~f~~": "<b>a</b> <em>b</em> <em>c</em> <b>d e</b> <del>f</del>",
    "***a*** **b *c*** *d **e** f*": "<em><b>a</b></em> <b>b <em>c</em></b> <em>d <b>e</b> f</em>",
    "**x**2 + y**2** **`*a`**": "<b>x**2 + y**2</b> <b><code>*a</code></b>",
    "**$5** or **$6**, **a**/**b**": "<b>$5</b> or <b>$6</b>, <b>a</b>/<b>b</b>",
    "**H**yper **Note:**this 是**重点**了": "<b>H</b>yper <b>Note:</b>this 是<b>重点</b>了",
    "**1.** a **+** b **=>**": "<b>1.</b> a <b>+</b> b <b>=&gt;</b>",
    "\\begin{x}\n- a\n\\end{x}\n*b*": "\\begin{x}\n- a\n\\end{x}<em>b</em>",
    "**__init__** (*a*) **.env**": "<b>__init__</b> (<em>a</em>) <b>.env</b>",
    r"\*a\* b\_c `` `d` ``": "*a* b_c <code>`d`</code>",
    "[**b**](http://h/a_(b))": '<a href="http://h/a_(b)"><b>b</b></a>',
    "(http://h/_a_/b_(c)).": '(<a href="http://h/_a_/b_(c)">http://h/_a_/b_(c)</a>).',
    "**http://h/a**": '<b><a href="http://h/a">http://h/a</a></b>',
    "# a\u2028b": "<h3>a\u2028b</h3>",
    "> a\n>> b": "<blockquote>a<blockquote>b</blockquote></blockquote>",
    "a\n\n    # b\n\n      *c*\n\nd": "a" + code("# b\n\n  *c*") + "d",
    "\tif a:\n\t\tb": code("if a:\n\tb"),
    "~~~py\n```\n*a*\n~~~": code("```\n*a*", "py"),
    "```\na\n    ```\nb\n```": code("a\n    ```\nb"),
    "```c\n#include\n- open": code("#include\n- open", "c"),
    "3. a\n7. b": '<ol start="3"><li value="3">a</li><li value="7">b</li></ol>',
    "1. a\n1. b": '<ol start="1"><li>a</li><li>b</li></ol>',
    "- a\n\t- b\n\t\t- c": "<ul><li>a<ul><li>b<ul><li>c</li></ul></li></ul></li></ul>",
    "- a\n+ b": '<ul><li>a</li></ul><ul data-marker="plus"><li>b</li></ul>',
    "- ```\n  - a\n    b\n  ```\n- c": "<ul><li>" + code("- a\n  b") + "</li><li>c</li></ul>",
    "- a\n  ```\nif b:\n  *c*\n  ```\nd": "<ul><li>a" + code("if b:\n  *c*") + "</li></ul>d",
    "a|b\n-|-\n`c|d`|`e\\|f`\n$|g|$|h\\|i|j": "<table><tr><th>a</th><th>b</th></tr>"
    "<tr><td><code>c|d</code></td><td><code>e|f</code></td></tr>"
    "<tr><td>$|g|$</td><td>h|i|j</td></tr></table>",
}


@pytest.fixture(scope="module")
def render(browser):
    """Runs the page's own modules, without the chat around them."""

    def serve(route):
        if name := urlsplit(route.request.url).path.lstrip("/"):
            source = resources.files("octavo.web").joinpath("scripts", name).read_bytes()
            route.fulfill(body=source, content_type="text/javascript")
        else:
            route.fulfill(body="", content_type="text/html")

    with ScriptedServer() as server, browser.new_page() as page:
        page.route("**/*", serve)
        page.goto(server.url)
        yield lambda streams: page.evaluate(RENDER, streams)


def simplified(html):
    """Without the wrappers and attributes that carry no meaning."""
    html = re.sub(r' (class|title|target|rel|tabindex)="[^"]*"', "", html)
    return re.sub(r"</?(p|div|span)>", "", html).replace("strong>", "b>")


def random_texts(count):
    """Marks of every kind, jumbled with numbered words."""
    marks = [*"*_`~$\\|#>-+[]() \t", "**", "__", "~~", "$$", "\\(", "\\)", "\\[", "\\]", " ", " "]
    marks += ["\n", "\n", "\n\n", "\n```", "\n~~~", "\n- ", "\n  ", "\n    ", "\n2. ", "\n> "]
    marks += ["\n# ", "\n-|-\n", "\r", "\u2028", "<i>", "](http://h)", " http://h/"]
    chance = random.Random(0)
    return [
        "".join(chance.choice(marks) if chance.random() < 0.7 else f"w{n}w" for n in range(40))
        for _ in range(count)
    ]


def test_an_answer_shows_its_operators_indented_code_and_styled_links(page, server):
    answer = ask(page, "Q")
    server.reply().finish("x**2 + y**2 in __init__\n\n    a = *b*\n\n[**b**](http://h/)")
    expect(finished(answer).locator(".markdown p").first).to_have_text("x**2 + y**2 in __init__")
    expect(answer.locator("pre")).to_have_text("a = *b*")
    expect(answer.locator("a strong")).to_have_text("b")


def test_code_and_maths_outside_code_spans_keep_every_character(render):
    assert [each["text"] for each in render([[text] for text in VERBATIM])] == VERBATIM


def test_each_form_renders(render):
    shown = [simplified(each["html"]) for each in render([[text] for text in RENDERED])]
    assert dict(zip(RENDERED, shown, strict=True)) == RENDERED


def test_any_arithmetic_is_shown_as_written(render):
    chance = random.Random(0)

    def expression(depth):
        if not depth:
            return chance.choice(["x", "2", "n_1", "_y", "a[i]", "__len__()", "3.5", "π"])
        operator = chance.choice(["*", "**", " * ", " ** ", "+", " - ", "/", "*-", "**-"])
        text = operator.join(expression(chance.randrange(depth)) for _ in range(2))
        return chance.choice(["{}", "({})", "f({})"]).format(text)

    texts = [expression(5) for _ in range(1000)]
    assert [each["text"] for each in render([[text] for text in texts])] == texts


def test_no_word_is_lost_or_moved_and_no_markup_gets_in(render):
    texts = random_texts(1000)
    for text, shown in zip(texts, render([[text] for text in texts]), strict=True):
        assert re.findall(r"w\d+w", shown["text"]) == re.findall(r"w\d+w", text), text
        assert shown["text"].count("<i>") == text.count("<i>"), text


def test_a_streamed_text_ends_up_as_the_whole_text_would(render):
    texts = [*RENDERED, *random_texts(150)]
    streamed = render([[text[:end] for end in range(len(text) + 1)] for text in texts])
    assert streamed == render([[text] for text in texts])
