"""Seeded mutations of every sample. For a longer run: FUZZ_ROUNDS=20000 FUZZ_SEED=1 pytest -k mutated."""

import gzip
import json
import os
import random
import re

from hang_logs import ALL_CASES, CASES, SAMPLES, case, report_on

from unstall import UnstallError

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "400"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))
NUMBERS = [b"", b"0", b"-1", b"9999999", b"9" * 5000, b"1-9999999", b"null", "\u0663\xb2".encode()]
TOKENS = [b"\n", b"\r", b"\0", b"\x1b[", b"\x1b]", b"\xff", b"(", b'"', b"[rank1]:", b"3: ", b" " * 3000, b"#0 "]


def mutate(data, corpus, chance):
    start = chance.randrange(len(data) + 1)
    end = start + chance.choice([0, 1, 10, 300])
    other = chance.choice(corpus)
    numbers = list(re.finditer(rb"\d+", data))
    how = chance.randrange(6)
    if how == 0 and numbers:
        start, end = chance.choice(numbers).span()
        return data[:start] + chance.choice(NUMBERS) + data[end:]
    if how == 1:
        lines = data.split(b"\n")
        return b"\n".join(chance.sample(lines, chance.randint(1, len(lines))))
    inserts = [b"", chance.choice(TOKENS), chance.randbytes(4), data[start:end] * 20, other[start : start + 2000]]
    return data[:start] + chance.choice(inserts) + data[end:]


def test_a_mutated_file_gets_a_report_or_a_clear_error():
    corpus = [case(name)[0].encode() for name in ALL_CASES] * 2
    corpus += [report_on(case(name)[0]).to_json().encode() for name in CASES]
    corpus += [gzip.decompress(path.read_bytes())[:30_000] for path in sorted(SAMPLES.rglob("*.gz"))]
    chance, reports = random.Random(SEED), 0
    for _ in range(ROUNDS):
        data = chance.choice(corpus)
        for _ in range(chance.randint(1, 5)):
            data = mutate(data, corpus, chance)
        try:
            report = report_on(data)  # a failure leaves its input in the test's folder
        except UnstallError as error:
            assert str(error).isprintable()
            continue
        reports += 1
        assert report.to_text().replace("\n", "").isprintable()
        printed = json.loads(report.to_json())
        assert not set(printed["suspect_ranks"]) & set(printed["waiting_ranks"])
    assert reports > ROUNDS / 2
