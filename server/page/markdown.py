"""Parses Markdown for the page, which builds elements from the tree and never sees HTML."""

from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pydantic import Field

from cpuinfer.server import limits
from cpuinfer.server.apis.body import RequestBody
from cpuinfer.server.apis.context import Context
from cpuinfer.server.wire import Json

_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_LINKED = ("http://", "https://", "mailto:")


class MarkdownBody(RequestBody):
    GENERATES: ClassVar[bool] = False

    text: str = Field(max_length=limits.MARKDOWN_CHARACTERS)

    @property
    def is_slow(self) -> bool:
        return True


def markdown(context: Context, body: MarkdownBody) -> Json:
    """For the page alone: a text's blocks, each with its first line."""
    tree = SyntaxTreeNode(_PARSER.parse(body.text))
    return {
        "blocks": [_element(node) | {"line": node.map and node.map[0]} for node in tree.children]
    }


def _element(node: SyntaxTreeNode) -> Json:
    if node.type in ("fence", "code_block"):
        code = {"tag": "code", "children": [node.content]}
        return {"tag": "pre", "language": node.info.strip(), "children": [code]}
    if node.type == "code_inline":
        return {"tag": "code", "children": [node.content]}
    children = _children(node)
    if node.type in ("link", "image"):  # An image is only linked to, so that nothing is loaded.
        address = str(node.attrs.get("href") or node.attrs.get("src"))
        if not address.lower().startswith(_LINKED):
            return {"tag": "span", "children": children}
        return {"tag": "a", "href": address, "children": children or [address]}
    element: Json = {"tag": node.tag, "children": children}
    if "start" in node.attrs:
        element["start"] = node.attrs["start"]
    if "style" in node.attrs:
        element["align"] = str(node.attrs["style"]).removeprefix("text-align:")
    return element


def _children(node: SyntaxTreeNode) -> list[Json | str]:
    children: list[Json | str] = []
    for child in node.children:
        if child.type == "inline" or child.hidden:  # A tight list's paragraphs are hidden.
            children += _children(child)
        elif child.type in ("text", "text_special"):
            children.append(child.content)
        else:
            children.append(_element(child))
    return children
