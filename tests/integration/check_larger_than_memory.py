"""Saves a generator of 6 GiB and reads it back fully shuffled, in processes that may not hold a third of it.

Then each zip program that is installed reads the file: `python -m tests.integration.check_larger_than_memory [GIB]`.
"""

import concurrent.futures
import multiprocessing
import pathlib
import resource
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile

import numpy as np
import psutil

WORDS = 12 * 2**10 // 8
STREAM_IN_JAVA = """
import java.io.*;
import java.util.zip.*;
public class Read {
  public static void main(String[] arguments) throws IOException {
    try (var zip = new ZipInputStream(new BufferedInputStream(new FileInputStream(arguments[0]), 1 << 20));
         var listed = new ZipFile(arguments[0])) {
      int count = 0;
      for (ZipEntry entry; (entry = zip.getNextEntry()) != null; count++)
        if (zip.transferTo(OutputStream.nullOutputStream()) != listed.getEntry(entry.getName()).getSize())
          throw new IOException(entry.getName());
      if (count != listed.size()) throw new IOException("members are missing");
    }
  }
}
"""


def contents(numbers):
    return np.asarray(numbers)[..., None] * WORDS + np.arange(WORDS)


def save(path, count):
    import tensorflow as tf

    import dataset_serialization as ds

    spec = tf.TensorSpec([WORDS], tf.int64)
    rows = tf.data.Dataset.from_generator(lambda: map(contents, range(count)), output_signature=spec)
    with warnings.catch_warnings(action="ignore", category=ds.RecordedStageWarning):
        ds.save_dataset(rows, path)


def read(path, count):
    import dataset_serialization as ds

    order = []
    for batch in ds.load_dataset(path, mmap=True).shuffle(count).batch(64).as_numpy_iterator():
        order += (numbers := batch[:, 0] // WORDS).tolist()
        assert (batch == contents(numbers)).all()
    assert sorted(order) == list(range(count))
    assert count < 1000 or abs(np.corrcoef(order, range(count))[0, 1]) < 0.1


def memory_for_a_tiny_dataset(path):
    save(path, 3)
    read(path, 3)
    return psutil.Process().memory_info().data


def capped(limit, function, *arguments):
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    function(*arguments)


def in_new_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def read_with_other_programs(path):
    assert zipfile.ZipFile(path).testzip() is None
    print("zipfile reads it")
    (source := path.with_name("Read.java")).write_text(STREAM_IN_JAVA)
    for command in (["unzip", "-tq"], ["7zz", "t"], ["java", source]):
        if shutil.which(command[0]):
            subprocess.run([*command, path], check=True, stdout=subprocess.DEVNULL)
        print(command[0], "reads it" if shutil.which(command[0]) else "is not installed")


def main(gibibytes="6"):
    count = int(float(gibibytes) * 2**30) // (8 * WORDS)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "rows.zip")
        limit = in_new_process(memory_for_a_tiny_dataset, path) + 2**30
        for step in (save, read):
            in_new_process(capped, limit, step, path, count)
            print(f"{step.__name__}: {count:,} rows, {path.stat().st_size:,} bytes, within {limit:,} bytes of memory")
        read_with_other_programs(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
