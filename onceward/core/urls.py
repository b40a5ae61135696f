"""Rules about where a model may send a request."""

import re
from ipaddress import IPv6Address, ip_address, ip_network

from onceward.core.messages import Message, with_calls

_GLOBAL_UNICAST = ip_network("2000::/3")
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if ip.ipv4_mapped:
            return is_public(str(ip.ipv4_mapped))
        # Other ranges and tunnels (NAT64, 6to4, Teredo) can carry a private IPv4 address.
        return ip in _GLOBAL_UNICAST and ip.is_global and not (ip.sixtofour or ip.teredo)
    return ip.is_global and not ip.is_multicast and ip not in _PROTOCOL_ASSIGNMENTS


def was_seen(url: str, instructions: str, transcript: list[Message]) -> bool:
    """Whether the model can have copied `url`, rather than built it around private data.

    Only outside text counts. A tool that computes would repeat any URL that the model asked
    it to, and so would a search for that URL.
    """
    whole = re.compile(re.escape(url.removesuffix("/")) + r"""/?[.,;:!?]*(?:$|[\s"'<>)\]\\`])""")
    if whole.search(instructions):
        return True
    for message, call in with_calls(transcript):
        if call and url in call["arguments"]:
            continue
        from_user = message["role"] == "user" and not {"note", "untrusted"} & message.keys()
        from_outside = "untrusted" in message and message.get("outcome") == "ok"
        if (from_user or from_outside) and whole.search(message["content"]):
            return True
    return False
