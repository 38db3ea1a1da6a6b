"""Random draws that repeat after a crash."""

import hashlib


def derive_seed(job_seed: int, *parts: str | int) -> int:
    digest = hashlib.sha256("/".join(map(str, (job_seed, *parts))).encode()).digest()
    return int.from_bytes(digest[:7], "big")
