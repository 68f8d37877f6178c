//! Converts a `qat_graph::Model` to ONNX's protobuf messages.
//!
//! Reading keeps the fields that no pass uses, such as doc strings, encoded in each item's `rest`.
//! Each function here decodes those and fills in the others, so that a round trip keeps them.

use anyhow::Result;
use prost::Message;
use prost::bytes::Bytes;
use qat_graph::{
    Attribute, AttributeValue, Encoding, Extent, Function, Graph, Model, Node, Opaque, Stored,
    Tensor, ValueInfo,
};

use crate::proto::attribute_proto::AttributeType;
use crate::proto::tensor_proto::DataLocation;
use crate::proto::tensor_shape_proto::{Dimension, dimension};
use crate::proto::{self, type_proto};
use crate::{external, read, tensor};

/// Converts one model, and collects its external data on the way.
pub struct ModelWriter<'a> {
    /// The name that the file of external data will have.
    pub data_name: &'a str,
    /// That file, once a tensor is stored in it.
    pub data: Option<external::DataFile>,
}

/// Decodes an item's `rest` into a message that has only those fields set.
fn restore<M: Message + Default>(rest: &Opaque) -> Result<M> {
    Ok(M::decode(rest.0.as_slice())?)
}

/// Sets a string field. For an empty string, the field stays as it was read: absent or empty.
fn set_text(field: &mut Option<String>, text: &str) {
    if !text.is_empty() {
        *field = Some(text.into());
    }
}

fn opsets(opsets: &[(String, i64)]) -> Vec<proto::OperatorSetIdProto> {
    let import = |(domain, version): &(String, i64)| proto::OperatorSetIdProto {
        domain: Some(domain.clone()),
        version: Some(*version),
    };
    opsets.iter().map(import).collect()
}

/// Returns a tensor's bytes without copying them.
fn shared_bytes(tensor: &Tensor) -> Bytes {
    // Clones of a tensor share its memory, so this one keeps the bytes alive at no cost.
    Bytes::from_owner(tensor.clone())
}

impl ModelWriter<'_> {
    /// Converts a model. The message shares the memory of its tensors' `raw_data`.
    pub fn model(&mut self, model: &Model) -> Result<proto::ModelProto> {
        let mut proto = proto::ModelProto {
            ir_version: Some(model.ir_version),
            opset_import: opsets(&model.opsets),
            graph: Some(self.graph(&model.graph)?),
            functions: model
                .functions
                .iter()
                .map(|function| self.function(function))
                .collect::<Result<_>>()?,
            ..restore(&model.rest)?
        };
        set_text(&mut proto.producer_name, &model.producer);
        Ok(proto)
    }

    fn function(&mut self, function: &Function) -> Result<proto::FunctionProto> {
        let mut proto = proto::FunctionProto {
            input: function.inputs.clone(),
            output: function.outputs.clone(),
            attribute: function.attributes.clone(),
            attribute_proto: self.attributes(&function.defaults)?,
            node: self.nodes(&function.nodes)?,
            opset_import: opsets(&function.opsets),
            ..restore(&function.rest)?
        };
        set_text(&mut proto.name, &function.name);
        set_text(&mut proto.domain, &function.domain);
        set_text(&mut proto.overload, &function.overload);
        Ok(proto)
    }

    fn graph(&mut self, graph: &Graph) -> Result<proto::GraphProto> {
        let infos = |infos: &[ValueInfo]| infos.iter().map(value_info).collect::<Result<_>>();
        let mut proto = proto::GraphProto {
            node: self.nodes(&graph.nodes)?,
            input: infos(&graph.inputs)?,
            output: infos(&graph.outputs)?,
            value_info: infos(&graph.value_infos)?,
            ..restore(&graph.rest)?
        };
        set_text(&mut proto.name, &graph.name);
        for (name, stored) in &graph.initializers {
            proto.initializer.push(proto::TensorProto {
                name: Some(name.clone()),
                ..self.tensor(stored)?
            });
        }
        Ok(proto)
    }

    fn nodes(&mut self, nodes: &[Node]) -> Result<Vec<proto::NodeProto>> {
        let write = |node: &Node| {
            let mut proto = proto::NodeProto {
                input: node.inputs.clone(),
                output: node.outputs.clone(),
                attribute: self.attributes(&node.attributes)?,
                ..restore(&node.rest)?
            };
            set_text(&mut proto.name, &node.name);
            set_text(&mut proto.op_type, &node.op_type);
            set_text(&mut proto.domain, &node.domain);
            set_text(&mut proto.overload, &node.overload);
            Ok(proto)
        };
        nodes.iter().map(write).collect()
    }

    fn attributes(&mut self, attributes: &[Attribute]) -> Result<Vec<proto::AttributeProto>> {
        attributes
            .iter()
            .map(|attribute| self.attribute(attribute))
            .collect()
    }

    fn attribute(&mut self, attribute: &Attribute) -> Result<proto::AttributeProto> {
        use proto::AttributeProto as Proto;
        let mut base: Proto = restore(&attribute.rest)?;
        set_text(&mut base.name, &attribute.name);
        let (kind, proto) = match &attribute.value {
            AttributeValue::Int(value) => (
                AttributeType::Int,
                Proto {
                    i: Some(*value),
                    ..base
                },
            ),
            AttributeValue::Float(value) => (
                AttributeType::Float,
                Proto {
                    f: Some(*value),
                    ..base
                },
            ),
            AttributeValue::Text(text) => (
                AttributeType::String,
                Proto {
                    s: Some(text.clone().into()),
                    ..base
                },
            ),
            AttributeValue::Ints(values) => (
                AttributeType::Ints,
                Proto {
                    ints: values.clone(),
                    ..base
                },
            ),
            AttributeValue::Floats(values) => (
                AttributeType::Floats,
                Proto {
                    floats: values.clone(),
                    ..base
                },
            ),
            AttributeValue::Texts(texts) => (
                AttributeType::Strings,
                Proto {
                    strings: texts.iter().cloned().map(Vec::from).collect(),
                    ..base
                },
            ),
            AttributeValue::Tensor(stored) => (
                AttributeType::Tensor,
                Proto {
                    t: Some(self.tensor(stored)?),
                    ..base
                },
            ),
            AttributeValue::Graph(graph) => (
                AttributeType::Graph,
                Proto {
                    g: Some(self.graph(graph)?),
                    ..base
                },
            ),
            // These two do not tell their type, so reading has left it in `rest`.
            AttributeValue::Reference(name) => {
                return Ok(Proto {
                    ref_attr_name: Some(name.clone()),
                    ..base
                });
            }
            AttributeValue::Other => return Ok(base),
        };
        Ok(Proto {
            r#type: Some(kind.into()),
            ..proto
        })
    }

    fn tensor(&mut self, stored: &Stored) -> Result<proto::TensorProto> {
        let value = &stored.tensor;
        let mut proto = proto::TensorProto {
            dims: value.shape().iter().map(|&size| size as i64).collect(),
            data_type: Some(value.dtype().to_onnx()),
            ..restore(&stored.rest)?
        };
        match stored.encoding {
            Encoding::Raw => proto.raw_data = Some(shared_bytes(value)),
            Encoding::Typed => tensor::put_typed(&mut proto, value.dtype(), value.bytes()),
            Encoding::External => {
                proto.set_data_location(DataLocation::External);
                let file = self.data.get_or_insert_default();
                proto.external_data = file.append(self.data_name, shared_bytes(value));
            }
        }
        Ok(proto)
    }
}

/// Converts a value's declaration. The type that was read stays, unless a pass has changed it:
/// `dtype` and `shape` cannot express every type, such as a sequence or a size written as -1.
/// Declares a sequence of float tensors, for which the graph type has no field.
pub fn float_sequence(name: &str) -> ValueInfo {
    let of_type = |value| proto::TypeProto {
        value: Some(value),
        ..Default::default()
    };
    let tensor = type_proto::Value::TensorType(type_proto::Tensor {
        elem_type: Some(qat_graph::DType::Float32.to_onnx()),
        shape: None,
    });
    let sequence = type_proto::Sequence {
        elem_type: Some(of_type(tensor).into()),
    };
    let declaration = proto::ValueInfoProto {
        r#type: Some(of_type(type_proto::Value::SequenceType(sequence.into()))),
        ..Default::default()
    };
    ValueInfo {
        rest: Opaque(declaration.encode_to_vec()),
        ..ValueInfo::untyped(name)
    }
}

fn value_info(info: &ValueInfo) -> Result<proto::ValueInfoProto> {
    let mut proto: proto::ValueInfoProto = restore(&info.rest)?;
    set_text(&mut proto.name, &info.name);
    let (dtype, shape) = read::declared_type(&proto);
    if dtype != info.dtype || shape != info.shape {
        let tensor = type_proto::Tensor {
            elem_type: info.dtype.map(|dtype| dtype.to_onnx()),
            shape: info.shape.as_deref().map(shape_proto),
        };
        proto.r#type.get_or_insert_default().value = Some(type_proto::Value::TensorType(tensor));
    }
    Ok(proto)
}

fn shape_proto(shape: &[Extent]) -> proto::TensorShapeProto {
    let dimension = |extent: &Extent| Dimension {
        value: match extent {
            Extent::Fixed(size) => Some(dimension::Value::DimValue(*size as i64)),
            Extent::Named(name) => Some(dimension::Value::DimParam(name.clone())),
            Extent::Unknown => None,
        },
        denotation: None,
    };
    proto::TensorShapeProto {
        dim: shape.iter().map(dimension).collect(),
    }
}
