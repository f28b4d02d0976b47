"""Recognizes names that are not paths (URLs and references to bytes), and removes their secrets for messages.

A URL's secrets are a password before the host, and a signature or token in the query.
"""

import hashlib
import re
from urllib.parse import unquote

from trainfeed.video.sources import arrow_refs

MAX_PATH = 4096  # characters; anything longer is base64
_MAX_LABEL = 200  # a label keeps this many characters of a path
# Parameters that say who may read and until when, and never what is read. Any other may choose the video.
_SIGNING = re.compile(
    r"(x-amz|x-goog|x-tos)-(algorithm|credential|date|expires|signedheaders|signature|security-token)"
    r"|x-oss-(signature|signature-version|credential|date|expires|access-key-id|additional-headers|security-token)"
    r"|q-(sign-algorithm|ak|sign-time|key-time|header-list|url-param-list|signature)|x-cos-security-token"
    r"|awsaccesskeyid|ossaccesskeyid|accesskeyid|googleaccessid|key-pair-id|keyname"
    r"|signature|expires|policy|security-token|auth_key",
    re.IGNORECASE,
)
_AZURE_SIGNING = re.compile(r"sig|s[vstepri]|spr|sip|srt|sk(oid|tid|[tesv])")  # short names, so only beside `sig`
_SCHEME = r"[A-Za-z][A-Za-z0-9]*://"
# A secret key may hold a slash. Digits and a slash after the colon are a port.
_USER = r"[^\s/?#]*@|[^\s/?#:@]*:(?!\d*/)[^\s?#@]*@"
_PARTS = re.compile(rf"({_SCHEME})({_USER})?([^?#]*)(?:\?([^#]*))?(.*)", re.DOTALL)
_USER_IN_TEXT = re.compile(rf"(?<=://)(?:{_USER})")
_QUERY_IN_TEXT = re.compile(r"(?<=[^\s?])\?[\w.~%-]+=[^\s'\"#]*")


def may_be_path(text: str) -> bool:
    """Return whether a file on disk could have this name."""
    return len(text) <= MAX_PATH and "\0" not in text and "://" not in text and not text.startswith("data:")


def is_url_or_reference(text: str) -> bool:
    """Return whether this is a URL or a reference, which is not looked for under a media folder or in an archive."""
    return arrow_refs.is_reference(text) or scheme_of(text[:64].lstrip()) not in (None, "file")


def shown(text: str) -> str:
    """Return the name without secrets or embedded bytes."""
    return arrow_refs.shown(text) if arrow_refs.is_reference(text) else shown_url(text)


def label_of(path: str, place: str) -> str:
    """Return the name that messages use for bytes that came with `path` (may be empty). It keeps the extension."""
    return f"<{place}> {shown_url(path)[-_MAX_LABEL:]}" if path else f"<{place}>"


def scheme_of(text: str) -> str | None:
    """Return the URL's scheme in lower case, or None if `text` is not a URL."""
    found = re.match(_SCHEME, text)
    return found[0].removesuffix("://").lower() if found else None


def has_user(url: str) -> bool:
    """Return whether the URL has a user name or password before its host."""
    return bool(_parts(url)[1])


def bare(url: str) -> str:
    """Return the URL without its user, query and fragment."""
    scheme, _, path, _, _ = _parts(url)
    return scheme + path


def stable_name(url: str, digits: int = 64) -> str:
    """Return a name with no secret that stays the same when the URL is signed again, but differs for another video."""
    scheme, _, path, query, _ = _parts(url)
    fields = [(unquote(field.partition("=")[0]), field) for field in query.split("&") if field]
    if "sig" in dict(fields):
        fields = [(name, field) for name, field in fields if not _AZURE_SIGNING.fullmatch(name)]
    choosing = "&".join(field for name, field in fields if not _SIGNING.fullmatch(name))
    digest = hashlib.sha256(choosing.encode(errors="backslashreplace")).hexdigest()
    return scheme + path + (f"?...{digest[:digits]}" if choosing else "")


def shown_url(text: str) -> str:
    """Return a path or URL as messages and logs show it. `?...` stands for a query."""
    url = text.strip()
    if scheme_of(url) in (None, "file"):
        return text
    _, _, _, query, fragment = _parts(url)
    name = stable_name(url, 8)
    return name + ("?..." if query and "?" not in name else "") + fragment


def without_secrets(message: str) -> str:
    """Remove secrets and embedded bytes from any text, such as a library's error that quotes a URL or a part of it."""
    return _QUERY_IN_TEXT.sub("?...", _USER_IN_TEXT.sub("", arrow_refs.without_bytes(message)))


def _parts(url: str) -> tuple[str, ...]:
    found = _PARTS.fullmatch(url)
    assert found is not None, "not a URL"
    return found.groups("")
