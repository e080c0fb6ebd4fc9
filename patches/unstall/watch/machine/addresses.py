"""This node's network addresses, by which another node's NCCL error names it. Nothing is sent or looked up."""

import ctypes
import ipaddress
import socket

# By family: where the address lies in a `struct sockaddr`.
_ADDRESS_BYTES: dict[int, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


class _Interface(ctypes.Structure):
    """The start of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def parse_address(text: str | bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """An IPv4 address is the same whether a socket spells it or a RoCE GID does, as in ::ffff:10.0.0.7."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def identifying(text: str | bytes) -> str:
    """Return the address in one spelling, or "" if it is none, or one that any node may have."""
    address = parse_address(text)
    if address is None or address.is_loopback or address.is_link_local or address.is_unspecified:
        return ""
    return str(address)


def own_addresses() -> list[str]:
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        return []
    found, pointer = set(), first.value
    while pointer:
        interface = _Interface.from_address(pointer)
        where = _ADDRESS_BYTES.get(ctypes.c_ushort.from_address(interface.address).value) if interface.address else None
        if where:
            found.add(identifying(ctypes.string_at(interface.address, where.stop)[where]))
        pointer = interface.next
    libc.freeifaddrs(first)
    return sorted(found - {""})
