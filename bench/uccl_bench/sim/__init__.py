"""The packet-level simulator: the real engine on a modelled fabric, in virtual time."""
