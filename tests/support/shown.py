"""Reads a page of `trainfeed show` as a person would: by its visible text and its pictures."""

import base64
import io
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

import numpy as np
from PIL import Image

_EMPTY = ("meta", "img")


@dataclass
class Element:
    tag: str
    attributes: dict = field(default_factory=dict)
    children: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def all(self, name=None):
        """By tag or by class."""
        found = []
        for child in self.children:
            if isinstance(child, Element):
                if name in (None, child.tag, *child.attributes.get("class", "").split()):
                    found.append(child)
                found += child.all(name)
        return found

    def texts(self, name):
        return [element.text.strip() for element in self.all(name)]

    @property
    def pictures(self):
        files = (base64.b64decode(image.attributes["src"].partition(",")[2]) for image in self.all("img"))
        return [np.array(Image.open(io.BytesIO(file))) for file in files]

    def captions(self, pattern):
        return [float(found[1]) for text in self.texts("figcaption") if (found := re.search(pattern, text))]

    @property
    def tokens(self):
        pairs = re.findall(r"(\w+) ([\d,]+)", " ".join(self.texts("counts")))
        return {kind: int(number.replace(",", "")) for kind, number in pairs}


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("page")]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(element := Element(tag, dict(attributes)))
        if tag not in _EMPTY:
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def read_page(path):
    parser = _Parser()
    parser.feed(path.read_text())
    [page] = parser.open
    return page


def show(lab, rows, *flags, **arguments):
    lab.trainfeed("show", rows, *flags, **arguments)
    return read_page(lab.folder / "show.html")
