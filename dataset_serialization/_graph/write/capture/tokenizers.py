"""Reading a SentencePiece model of `tensorflow_text` through its handle."""

import dataclasses

import tensorflow as tf

from dataset_serialization._errors import SerializationError
from dataset_serialization._graph.ir import build, handles, ops
from dataset_serialization._graph.ir.pipeline import Library, Node, constant, make
from dataset_serialization._graph.runtime import evaluation
from dataset_serialization._graph.write.capture import whole_graph
from dataset_serialization._tensorflow import variants


@dataclasses.dataclass
class SentencePiece:
    handle: tf.Tensor
    is_mutable = False

    def to_nodes(self) -> Node:
        """No op reads the model back, but TensorFlow writes it into the graph of a stage that captures the handle."""
        flat, library = [tf.TensorSpec([], tf.int64)], Library()
        nothing = make("RangeDataset", [constant(number, tf.int64) for number in (0, 0, 1)], **variants.structure(flat))
        holder = build.holding(nothing, flat, [self.handle], library)
        graph = whole_graph.message_of(evaluation.variant_of(holder, library))
        for definition in graph.node if graph else ():
            if definition.op == ops.SENTENCEPIECE:
                model = make(ops.SENTENCEPIECE, model=definition.attr["model"])
                handles.make_anonymous(model)
                return model
        raise SerializationError(
            'A SentencePiece model of the pipeline cannot be read. Keep its tokenizer alive, or pass record="all".'
        )
