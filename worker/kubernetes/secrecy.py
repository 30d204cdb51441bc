"""Which parts of a service file must never be printed."""

import re

from headrace.schemas.service.source import Where

#: Stands in a text for a value that only the Secret has.
HIDDEN = "\0"

_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|credentials?|authorization|(api|access|secret|private|license)[_-]?key"
    r"|otlp_(\w+_)?headers|(?<!pad_|bos_|eos_|unk_|sep_|cls_|end_|max_|min_|per_)(?<!mask_|stop_)token)$",
    re.IGNORECASE,
)
_SECRET_FILE = re.compile(r"password|secret|credential|(^|[\W_])(key|token|cert|pem|p12|pfx|env)([\W_]|$)", re.I)
_LOGIN = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
# A web address with a user and no password has a token for its user.
_TOKEN_LOGIN = re.compile(r"https?://([^/:@\s]+):?@", re.IGNORECASE)
_PARAMETER = re.compile(r"[?&]([\w.-]+)=([^&#\s]+)")
_SECRET_PARAMETER = re.compile(r"key|sig|([\w.-]*-)?signature", re.IGNORECASE)
_PUBLIC_HEADER = re.compile(r"accept(-\w+)?|user-agent", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_secret_file(*names: str) -> bool:
    """By the names of the file and of the option that gives it."""
    return any(map(_SECRET_FILE.search, names))


def is_config(where: Where) -> bool:
    return where[:5:2] == ("workflows", "nodes", "config")


def may_be_secret(where: Where, text: str) -> bool:
    """Where a variable's value is not printed unless the user asks for that."""
    if is_config(where) or _is_secret_place(where) or _in_address(text):
        return True
    return where[::2] == ("tables", "source") or where[-1] == "username" or "extensions" in where


def shows_secret(where: Where, text: str) -> bool:
    if any(secret.strip(HIDDEN) for secret in _in_address(text)):
        return True
    return _is_secret_place(where) and not re.fullmatch(rf"((Bearer |Basic |Token )?{HIDDEN}(\W?{HIDDEN})*)?", text)


def _in_address(text: str) -> list[str]:
    """Redis takes its password as a parameter too, and so do many web services their keys."""
    parameters = _PARAMETER.findall(text) if "://" in text else []
    values = [value for name, value in parameters if is_secret_name(name) or _SECRET_PARAMETER.fullmatch(name)]
    return [*_LOGIN.findall(text), *_TOKEN_LOGIN.findall(text), *values]


def _is_secret_place(where: Where) -> bool:
    # There, keys are the names of a user's columns and headers.
    if where[0] in ("workflows", "endpoints") and not is_config(where):
        return False
    key = next(part for part in reversed(where) if isinstance(part, str))
    return is_secret_name(key) or (where[-2:-1] == ("headers",) and not _PUBLIC_HEADER.fullmatch(key))
