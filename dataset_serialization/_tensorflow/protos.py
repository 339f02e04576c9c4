"""Gathers TensorFlow's protobuf messages, which it exports only from private modules."""

from google.protobuf.message import EncodeError
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.dataset_metadata_pb2 import Metadata as DatasetMetadata
from tensorflow.core.framework.dataset_options_pb2 import Options as DatasetOptions
from tensorflow.core.framework.dataset_pb2 import CompressedElement
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef, OpList
from tensorflow.core.framework.resource_handle_pb2 import ResourceHandleProto
from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto
from tensorflow.core.function.trace_type.serialization_pb2 import SerializedTraceType
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.snapshot_pb2 import SnapshotMetadataRecord as SnapshotMetadata
from tensorflow.core.protobuf.struct_pb2 import StructuredValue, TypeSpecProto
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

__all__ = [
    "AttrValue",
    "CompressedElement",
    "DatasetMetadata",
    "DatasetOptions",
    "EncodeError",
    "FunctionDef",
    "GraphDef",
    "NodeDef",
    "OpDef",
    "OpList",
    "ResourceHandleProto",
    "SavedModel",
    "SerializedTraceType",
    "SnapshotMetadata",
    "StructuredValue",
    "TensorProto",
    "TrackableObjectGraph",
    "TypeSpecProto",
    "VariantTensorDataProto",
]
