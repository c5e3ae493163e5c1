"""Reads a report's page with the standard library's parser."""

from html.parser import HTMLParser

MARKUP = """"'></title></svg></pre><script>alert(1)</script><img src=x onerror=y>&amp;{{7*7}}"""
"""A name that would break out of an attribute or an element if it were not escaped."""


class Page(HTMLParser):
    """The text and the elements of a page's body. It fails if the page could run a script or load anything."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._texts = [], []
        self.feed(html.decode())
        self.text = " ".join(" ".join(self._texts).split())
        assert b"url(" not in html

    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "img", "link", "iframe", "object")
        assert not [name for name, _ in attributes if name in ("src", "href") or name.startswith("on")]
        self.elements.append((tag, dict(attributes)))
        if tag == "body":
            self._texts.clear()

    def handle_data(self, data):
        self._texts.append(data)

    def numbers(self, tag, attribute):
        return [float(attributes[attribute].rstrip("%")) for name, attributes in self.elements if name == tag]
