"""`python -m tests.fuzz.run PARSER SECONDS` fuzzes one parser with atheris. A finding is saved under build/fuzz/."""

import pathlib
import random
import sys
import warnings

import atheris
import tensorflow as tf  # noqa: F401  Imported first, so that it is not instrumented.

with atheris.instrument_imports(include=["dataset_serialization"]):
    from tests.fuzz import targets


def main(name, seconds):
    target, corpus = targets.TARGETS[name], pathlib.Path("build", "fuzz", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def mutate(data, most, seed):
        return target.mutate(data, random.Random(seed), lambda data: atheris.Mutate(data, most))[:most]

    warnings.simplefilter("ignore")
    limits = [f"-max_total_time={seconds}", f"-max_len={targets.MOST_BYTES}", "-timeout=10", "-rss_limit_mb=3000"]
    atheris.Setup([name, *limits, f"-artifact_prefix={corpus}-", str(corpus)], target.parse, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
