"""What each `format` of a string means, as a pattern. The names are JSON Schema's, Pydantic's and Zod's."""

_HEX = "[0-9a-fA-F]"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_IPV4_PREFIX = "/(?:3[0-2]|[12]?[0-9])"
_IPV6_PREFIX = "/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOURS = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_HOURS})"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_EMAIL = rf"(?:[\w'+-]+\.)*[\w'+-]*[\w+-]@(?:{_LABEL}\.)+[A-Za-z]{{2,}}"


def _ipv6() -> str:
    def groups(least: int, most: int) -> str:
        some = f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}" if most else ""
        return some if least else f"(?:{some})?"

    shortened = (f"{groups(before, before)}::{groups(0, 7 - before)}" for before in range(8))
    return f"(?:{groups(8, 8)}|{'|'.join(shortened)})"


def _ipv4_network(prefix: int) -> str:
    """All its bits after the prefix are zero, as in IPv6's."""
    steps = (1 << min(max(end - prefix, 0), 8) for end in (8, 16, 24, 32))
    parts = (_BYTE if step == 1 else f"(?:{'|'.join(map(str, range(0, 256, step)))})" for step in steps)
    return r"\.".join(parts) + f"/{prefix}"


def _ipv6_network(prefix: int) -> str:
    whole, bits = divmod(prefix, 16)
    groups = [f"{_HEX}{{1,4}}"] * whole
    if bits:
        zeros, zero_bits = divmod(16 - bits, 4)
        digit = "".join(f"{value:x}" for value in range(0, 16, 1 << zero_bits))
        groups.append(f"{_HEX}{{0,{3 - zeros}}}[{digit}]{'0' * zeros}")
    return f"{':'.join(groups)}{'::' * (len(groups) < 8)}/{prefix}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(signs: str) -> str:
    digit = f"[A-Za-z0-9{signs}]"
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK = "|".join(map(_ipv6_network, range(129)))

# llguidance knows the first four as well, but allows what validators refuse, such as a second numbered 60.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": _EMAIL,
    "name-email": rf"\w+(?: \w+)* <{_EMAIL}>",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipv4": _IPV4,
    "ipv4interface": _IPV4 + _IPV4_PREFIX,
    "ipv6interface": _ipv6() + _IPV6_PREFIX,
    "ipvanyaddress": f"{_IPV4}|{_ipv6()}",
    "ipvanyinterface": f"{_IPV4}{_IPV4_PREFIX}|{_ipv6()}{_IPV6_PREFIX}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    **dict.fromkeys(("path", "file-path", "directory-path"), r"[^\x00]+"),
}
ANY_STRING_FORMATS = frozenset({"binary", "password"})
LLGUIDANCE_FORMATS = frozenset({"duration", "hostname", "ipv6", "uri"})
# These keep their meaning beside a pattern. Any other is taken for that pattern's name.
STANDARD_FORMATS = frozenset({"date", "time", "date-time", "email", "uuid", "ipv4"})
