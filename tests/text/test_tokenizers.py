"""Pipelines with the tokenizers of tensorflow_text and keras-hub."""

import functools
import io
import pickle
import textwrap

import keras_hub
import sentencepiece
import tensorflow as tf
import tensorflow_text as text
from absl.testing import absltest, parameterized

import dataset_serialization as ds
from dataset_serialization._graph.ir import ops
from dataset_serialization._tensorflow import runtime
from tests import pipelines, support
from tests.pickling.test_pickling import PicklingCase
from tests.support import D, exact_pass

LINES = ["the quick brown fox", "Jumps over the lazy dog!", "", "foxes jumped quickly"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "quick", "##ly", "fox", "##es", "jump", "##s", "##ed"]


@functools.cache
def trained(size=34):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES * 3), model_writer=model, vocab_size=size, hard_vocab_limit=False, minloglevel=2
    )
    return model.getvalue()


def table():
    return pipelines.static_table(WORDS, tf.range(len(WORDS), dtype=tf.int64))


def there_and_back():
    tokenizer = text.SentencepieceTokenizer(trained())
    return lambda line: (tokenizer.detokenize(tokenizer.tokenize(line)), tokenizer.vocab_size())


def with_and_without_bos():
    plain, marked = (text.SentencepieceTokenizer(trained(), add_bos=add) for add in (False, True))

    def tokenize(line):
        first = plain.tokenize(line)
        # tensorflow_text keeps `add_bos` in the model that both share, so calls at one time race, even in the sender.
        with tf.control_dependencies([first.flat_values]):
            return first, marked.tokenize(line)

    return tf.autograph.experimental.do_not_convert(tokenize)


TOKENIZERS = {
    "sentencepiece": there_and_back,
    "two_sentencepieces": with_and_without_bos,
    "fast_sentencepiece": lambda: text.FastSentencepieceTokenizer(trained()).tokenize,
    "wordpiece": lambda: text.WordpieceTokenizer(table()).tokenize,
    "fast_wordpiece": lambda: text.FastWordpieceTokenizer(WORDS).tokenize,
    "bert": lambda: text.BertTokenizer(table(), lower_case=True).tokenize,
    "fast_bert": lambda: text.FastBertTokenizer(WORDS, lower_case_nfd_strip_accents=True).tokenize,
    "keras_hub_sentencepiece": lambda: keras_hub.tokenizers.SentencePieceTokenizer(trained()),
    "keras_hub_wordpiece": lambda: keras_hub.tokenizers.WordPieceTokenizer(WORDS, lowercase=True),
}


def endless(tokenize):
    return D.from_tensor_slices(LINES).repeat().batch(3).map(lambda lines: tokenize(lines))


def first_batches(blob):
    return exact_pass(ds.deserialize_dataset(blob, allow=()).take(5))


class TokenizerTest(PicklingCase):
    @parameterized.named_parameters((name, name) for name in TOKENIZERS)
    def test_stays_lazy_and_needs_no_permission(self, name):
        dataset = endless(TOKENIZERS[name]())
        blob, expected = ds.serialize_dataset(dataset, record="never"), exact_pass(dataset.take(5))
        self.assertEqual(support.elsewhere(first_batches, blob), expected)
        self.assertEqual(first_batches(ds.serialize_dataset(ds.deserialize_dataset(blob))), expected)
        self.assertEqual(exact_pass(ds.deserialize_dataset(blob, seed=1, skip=1).take(4)), expected[1:])
        self.assertEqual(exact_pass(support.load_with_plain_tensorflow(blob, self.folder()).take(5)), expected)

    @parameterized.parameters(lambda d: d, support.opaque)
    def test_models_do_not_mix(self, wrap):
        tokenizers = [text.SentencepieceTokenizer(trained(size)) for size in (34, 40)]
        sent = [wrap(endless(tokenizer.tokenize).take(2)) for tokenizer in tokenizers]
        received = [ds.deserialize_dataset(ds.serialize_dataset(dataset)) for dataset in sent]
        self.assertNotEqual(*map(exact_pass, sent))
        self.assertEqual(exact_pass(D.zip(tuple(received))), exact_pass(D.zip(tuple(sent))))

    def test_sampled_tokens_count_as_random(self):
        sampler = text.SentencepieceTokenizer(trained(40), nbest_size=-1, alpha=0.01)
        self.assert_arrives(endless(sampler.tokenize).take(30).cache())
        with self.assertRaisesRegex(ds.SerializationError, "cannot replay.*SentencepieceTokenizeOp"):
            ds.deserialize_dataset(ds.serialize_dataset(endless(sampler.tokenize)), seed=1)

    def test_every_op_is_classified(self):
        self.assertEmpty(set(runtime.registered_ops()) - ops.CLASSIFIED)

    def test_receiver_is_told_to_import_the_library_and_a_pickle_imports_it(self):
        folder, dataset = self.folder(), endless(there_and_back()).take(2)
        ds.save_dataset(dataset, folder / "blob.zip")
        (folder / "dataset.pickle").write_bytes(pickle.dumps(dataset))
        script = """
            import pickle, dataset_serialization as ds
            print(ds.inspect_dataset("blob.zip").needs)
            try:
                ds.load_dataset("blob.zip")
            except ds.SerializationError as error:
                print(error)
            print(len(list(pickle.load(open("dataset.pickle", "rb")))))
        """
        result = support.python("-c", textwrap.dedent(script), cwd=folder)
        self.assertRegex(result.stdout, r"^\(\)\n.*`import tensorflow_text`.*\n2\n$", result.stderr)
        self.assertNotIn("pgrade", result.stdout)


if __name__ == "__main__":
    absltest.main()
