"""Keep API keys, tokens and passwords out of what is stored and shown."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

MASK_PREFIX = "hidden-"

_URL = re.compile(r"\bhttps?://[^\s'\"<>]*[^\s'\"<>.,;:)]", re.IGNORECASE)
# The parts of a URL's path that are known to be harmless. Any other part may be a token.
_PLAIN_PART = re.compile(rf"|v\d[a-z\d]{{0,6}}|api|openai|chat|completions|models|inference|{MASK_PREFIX}[0-9a-f]{{6}}")
_WITH_LOGIN = re.compile(r"(\b[a-z][\w+.-]*://)[^\s/@]*@", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"(.*_)?(api_?key|pass(word|wd|phrase)?|pwd|secret|credentials?|auth(orization)?|cookie"
    r"|(access|auth|api|hf|hub|bearer|judge|secret|private)_?(token|key))|token|key"
)
# `openai_key` holds a secret, but `answer_key` holds a column's name and `eos_token` a token.
_PERHAPS_SECRET_NAME, _PLAIN_VALUE = re.compile(r".*(key|token)s?"), re.compile(r".{0,7}|[a-z_. ]+|[<\[].*[>\]]")
_SECRET_VALUE = re.compile(
    r"(sk-|hf_|gh[pous]_|github_pat_|xox[abp]-|AKIA|AIza|gsk_|Bearer |Basic )[\w.=+/-]{8,}|.*\b(?i:password|pwd)=\S.*"
)


def public_address(url: str) -> str:
    """Return a URL's host and path, without its login and query. Parts that may be tokens are masked."""
    host, *parts = re.split("[?#]", re.sub(r"^(\w+://)?([^?#]*@)?", "", url))[0].split("/")
    return "/".join([host, *(part if _PLAIN_PART.fullmatch(part) else mask_secret(part) for part in parts)])


def public_url(url: str) -> str:
    """Return a URL that is safe to store: its scheme, followed by its `public_address`."""
    return f"{url.partition('://')[0]}://{public_address(url)}"


def mask_secret(secret: str) -> str:
    """Return `hidden-` and a short digest, which is enough to tell two secrets apart and too little to find either."""
    if re.fullmatch(f"{MASK_PREFIX}[0-9a-f]{{6}}", secret):
        return secret
    return MASK_PREFIX + hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"phasetrace", 1000).hex()[:6]


def without_logins(text: str) -> str:
    """Remove logins and queries from the URLs in a text. A library's error may quote a password or signature."""
    return _URL.sub(lambda url: re.sub(r"\?.*", "", url[0]), _WITH_LOGIN.sub(r"\1", text))


def without_credentials(value: Any, name: str = "") -> Any:
    """Return a copy of nested settings that is safe to store.

    URLs lose their logins and queries. A string is masked if it looks like a key, or if `name`, the setting that holds
    it, sounds like one.
    """
    if isinstance(value, Mapping):
        return {key: without_credentials(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_credentials(item, name) for item in value]
    if not (isinstance(value, str) and value):
        return value
    if _URL.fullmatch(value):
        return public_url(value)
    return mask_secret(value) if _is_secret(name, value) else _WITH_LOGIN.sub(r"\1", value)


def _is_secret(name: str, value: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name).lower()
    may_be_secret = _PERHAPS_SECRET_NAME.fullmatch(name) and not _PLAIN_VALUE.fullmatch(value)
    return bool(_SECRET_NAME.fullmatch(name) or may_be_secret or _SECRET_VALUE.fullmatch(value))
