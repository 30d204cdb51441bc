"""A service file with its `${VARIABLES}` left in, and where a pod gets each of them."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from headrace.schemas.errors import ServiceError
from headrace.schemas.service.service import Service
from headrace.schemas.service.source import VARIABLE, Source, Where, fill_variable, read_yaml
from headrace.worker.kubernetes.objects import to_yaml
from headrace.worker.kubernetes.secrecy import HIDDEN, is_secret_name, may_be_secret, shows_secret
from headrace.worker.kubernetes.settings import Settings

BROKERS: Where = ("kafka", "brokers")
LOOPBACK = re.compile(r"\s*(localhost|127\.[\d.]+|\[::1\])(:|,|$)")
# Valid as a password, a host, a port and a folder.
_STAND_IN = "1"


class Template:
    def __init__(self, path: Path, settings: Settings, shell: Mapping[str, str]) -> None:
        self.source = Source(str(path), path.absolute().parent)
        try:
            content = path.read_bytes()
        except OSError as error:
            raise ServiceError(f"{path}: can't read the service file: {error.strerror}") from None
        self._data = read_yaml(content.replace(b"${", b"$${"), self.source)
        self.texts = dict(_texts(self._data)) if isinstance(self._data, dict) else {}
        #: The variables whose values the manifests hold.
        self.plain = dict(settings.env)
        #: The variables that the Secret holds, and whether it must.
        self.secret = dict.fromkeys(settings.secret_env, True)
        self._sort_variables(shell)
        self._refuse_secrets()
        filled = _replaced(self._data, lambda where, _: (self.known(where) or "").replace(HIDDEN, _STAND_IN))
        self.service = Service(filled, self.source)

    def known(self, where: Where) -> str | None:
        """The text at a place as a pod will read it, with `HIDDEN` for what the Secret adds."""
        if where not in self.texts:
            return None
        return self._fill(where, lambda name, default: self._value(name, default or ""))

    def variable_at(self, where: Where) -> str | None:
        """The Secret's key, where the whole value is one."""
        match = VARIABLE.fullmatch(self.texts.get(where, ""))
        return match["name"] if match and match["name"] in self.secret else None

    def for_pods(self, paths: Mapping[Where, str]) -> str:
        """The file with these paths changed. Comments are left out, because old passwords live on in them."""
        moved = {where: path.replace("${", "$${") for where, path in paths.items()}
        return to_yaml([_replaced(self._data, moved.get)])

    def _value(self, name: str, default: str) -> str:
        return HIDDEN if name in self.secret else self.plain.get(name) or default

    def _fill(self, where: Where, value: Callable[[str, str | None], str]) -> str:
        def one(match: re.Match[str]) -> str:
            return value(match["name"], match["default"]) if match["name"] else fill_variable(match)

        with self.source.blame(where, _dotted(where)):
            return VARIABLE.sub(one, self.texts[where])

    def _sort_variables(self, shell: Mapping[str, str]) -> None:
        uses = [
            (may_be_secret(where, text), where, match["name"], match["default"])
            for where, text in self.texts.items()
            for match in VARIABLE.finditer(text)
            if match["name"]
        ]
        # What decides the resources, such as a name or a topic, shows in them anyway, so it goes first.
        for private, where, name, default in sorted(uses, key=lambda use: use[0]):
            is_brokers = where == BROKERS and VARIABLE.fullmatch(self.texts[where])
            if name in self.plain:
                continue
            if private:
                if name in shell or not default:
                    self.secret[name] = self.secret.get(name) or name in shell or default is None
            elif name in self.secret:
                if not is_brokers:
                    raise self.source.error(where, f"{_dotted(where)} decides the resources, so {name} can't be secret")
            elif name in shell:
                self.plain[name] = shell[name]
            elif is_brokers and (not default or LOOPBACK.match(default)):
                self.secret[name] = True
            elif default is None:
                raise self.source.error(where, f"the variable {name} is not set; set it, or pass --env {name}=VALUE")

    def _refuse_secrets(self) -> None:
        for where, text in self.texts.items():
            written = self._fill(where, lambda _, default: default or HIDDEN)
            named = any(one["default"] and is_secret_name(one["name"]) for one in VARIABLE.finditer(text))
            if named or shows_secret(where, written):
                advice = "write ${VARIABLE} for it, with no default, and the pods will take that from their Secret"
                raise self.source.error(where, f"{_dotted(where)} holds a secret, which would be printed; {advice}")
            if shows_secret(where, self.known(where) or ""):
                names = ", ".join(one["name"] for one in VARIABLE.finditer(text) if one["name"] in self.plain)
                advice = "leave it out of --env, and use it for nothing else"
                raise self.source.error(where, f"{_dotted(where)} is secret, and {names} would be printed; {advice}")
        for name, value in self.plain.items():
            if is_secret_name(name) or shows_secret(("env",), value):
                raise ServiceError(f"{name} looks secret, and would be printed; pass --secret-env {name} instead")


def _dotted(where: Where) -> str:
    # With no space after its colon, a secret becomes part of its key.
    return re.sub(r":.*", ":...", ".".join(map(str, where)), flags=re.DOTALL)


def _texts(data: object, where: Where = ()) -> Iterator[tuple[Where, str]]:
    """Whole numbers too, since a password may be one."""
    if isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _texts(value, (*where, key))
    elif type(data) in (str, int):
        yield where, str(data)


def _replaced(data: object, text_at: Callable[[Where, str], str], where: Where = ()) -> object:
    if isinstance(data, dict):
        # Keys take no variables, so reading them did not undo the escape.
        return {key.replace("$${", "${"): _replaced(value, text_at, (*where, key)) for key, value in data.items()}
    if isinstance(data, list):
        return [_replaced(value, text_at, (*where, index)) for index, value in enumerate(data)]
    return text_at(where, data) if isinstance(data, str) else data
