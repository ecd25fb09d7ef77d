"""The licence of a base model, which passes on to every model that is made from it."""

import re
from typing import Any, NamedTuple
from urllib.parse import quote

from hf_vit.errors import HfVitError

HUB = "https://huggingface.co"


class Licence(NamedTuple):
    """As the fields of a model card."""

    license: str | None = None  # one of the Hub's ids, or "other"
    license_name: str | None = None
    license_link: str | None = None

    @classmethod
    def from_card(cls, card: dict[str, Any], base_model: str | None) -> "Licence":
        def text(field: str) -> str | None:
            value = card.get(field)
            return str(value[0] if isinstance(value, list) else value) if value else None

        link = text("license_link")
        if link and not re.match("https?://", link):  # a file in the base's repository
            link = base_model and f"{HUB}/{base_model}/blob/main/{link}"
        return cls(text("license"), text("license_name"), link)

    @property
    def name(self) -> str | None:
        return self.license_name or self.license

    def address(self, base_model: str | None) -> str | None:
        """Of its text, or else of the base's own card. It is safe within a Markdown link."""
        link = self.license_link or (base_model and f"{HUB}/{base_model}")
        return link and quote(link, safe=":/?#=&%")

    def check_public(self) -> None:
        names = f"{self.license} {self.license_name}".lower()
        if re.search(r"\bnd\b|no.?deriv", names):
            raise HfVitError(
                f"The base model's licence, {self.name}, does not allow sharing a model that is "
                "made from it. Leave out --public, or train from another --model."
            )
