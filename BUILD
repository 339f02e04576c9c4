# The targets use the Python on PATH, and the packages that are installed in it.

load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

py_library(
    name = "library",
    srcs = glob(["dataset_serialization/**/*.py"]),
    data = [
        "dataset_serialization/_graph/ir/op_effects.txt",
        "dataset_serialization/py.typed",
    ],
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_binary(
    name = "dataset-serialization",
    srcs = ["dataset_serialization/__main__.py"],
    main = "dataset_serialization/__main__.py",
    deps = [":library"],
)

py_library(
    name = "benchmark_library",
    srcs = glob(["benchmarks/*.py"]),
    deps = [":library"],
)

# It holds the tests too, as some take classes from others.
py_library(
    name = "test_support",
    testonly = True,
    srcs = glob([
        "examples/*.py",
        "testdata/*.py",
        "tests/**/*.py",
    ]),
    data = [
        "CHANGELOG.md",
        "README.md",
    ] + glob(
        [
            "docs/**",
            "testdata/**",
        ],
        exclude = ["**/*.py*"],
    ),
    deps = [":library"],
)

[
    py_test(
        name = path.removeprefix("tests/").removesuffix(".py").replace("/", "_"),
        size = "medium",
        timeout = "long",
        srcs = [path],
        main = path,
        # These need the environment of `make test-tff`, so they run only when they are named.
        tags = ["manual"] if path.startswith("tests/tff/") else [],
        deps = [":test_support"],
    )
    for path in glob(["tests/**/test_*.py"])
]
