"""Parse the HTML report."""

from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self._texts = [], []
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source[self.source.index("<body>") :])
        self.text = " ".join(" ".join(self._texts).split())
        self.links = [
            link
            for _, attributes in self.tags
            for key, link in attributes.items()
            if key in ("src", "srcset", "href")
        ]
        self.charts = [ElementTree.fromstring(b64decode(link.split(",")[1])) for link in self.links]
        self.captions = [attributes["alt"] for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self._texts.append(data)
