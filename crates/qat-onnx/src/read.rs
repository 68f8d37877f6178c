//! Converts protobuf messages to the graph type.
//!
//! Each function takes the fields that it models out of its message, and then encodes what is left
//! as `rest`. That must therefore come last.

use std::collections::HashSet;
use std::io::SeekFrom;
use std::mem::take;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use prost::bytes::Bytes;
use qat_graph::{
    Attribute, AttributeValue, DType, Encoding, Extent, Function, Graph, Model, Node, Opaque,
    Stored, Tensor, ValueInfo,
};

use crate::external::Loading;
use crate::proto::attribute_proto::AttributeType;
use crate::proto::tensor_proto::DataLocation;
use crate::proto::tensor_shape_proto::dimension;
use crate::proto::{self, type_proto};
use crate::wire::{ModelBytes, Span};
use crate::{external, sparse, tensor};

/// Converts one model, and reads its external data on the way.
pub struct ModelReader<'a> {
    /// The model's path, beside which its external data lies. A model in memory has none.
    pub path: Option<&'a Path>,
    pub loading: Loading,
    /// The files that have been read so far.
    pub files: &'a mut Vec<PathBuf>,
}

/// Takes a string out of its field. An empty one stays in place, so that it is still present when
/// the message is written again.
fn text(field: &mut Option<String>) -> String {
    field.take_if(|text| !text.is_empty()).unwrap_or_default()
}

/// Encodes the fields that are left in a message.
fn rest(message: &impl Message) -> Opaque {
    Opaque(message.encode_to_vec())
}

/// Converts a tensor's sizes, and refuses negative ones.
fn shape_of(dims: &[i64]) -> Result<Vec<usize>> {
    let shape: Option<Vec<usize>> = dims.iter().map(|&size| size.try_into().ok()).collect();
    shape.with_context(|| format!("its shape {dims:?} has a negative size"))
}

fn opsets(imports: Vec<proto::OperatorSetIdProto>) -> Vec<(String, i64)> {
    imports
        .iter()
        .map(|import| (import.domain().to_owned(), import.version()))
        .collect()
}

impl ModelReader<'_> {
    /// Converts a model whose weights are still in `source`: in place of the `raw_data` of each
    /// initializer of its main graph, it has a [`Span`].
    pub fn model(
        &mut self,
        mut model: proto::ModelProto,
        source: &mut dyn ModelBytes,
    ) -> Result<Model> {
        Ok(Model {
            ir_version: model.ir_version.take().unwrap_or_default(),
            opsets: opsets(take(&mut model.opset_import)),
            producer: text(&mut model.producer_name),
            graph: self.graph(model.graph.take().unwrap_or_default(), Some(source))?,
            functions: take(&mut model.functions)
                .into_iter()
                .map(|function| self.function(function))
                .collect::<Result<_>>()?,
            rest: rest(&model),
        })
    }

    fn function(&mut self, mut function: proto::FunctionProto) -> Result<Function> {
        Ok(Function {
            name: text(&mut function.name),
            domain: text(&mut function.domain),
            overload: text(&mut function.overload),
            inputs: take(&mut function.input),
            outputs: take(&mut function.output),
            attributes: take(&mut function.attribute),
            defaults: self.attributes(take(&mut function.attribute_proto))?,
            nodes: self.nodes(take(&mut function.node))?,
            opsets: opsets(take(&mut function.opset_import)),
            rest: rest(&function),
        })
    }

    /// Converts a graph. Only the main graph has a `source`, to which its initializers refer.
    fn graph(
        &mut self,
        mut graph: proto::GraphProto,
        mut source: Option<&mut dyn ModelBytes>,
    ) -> Result<Graph> {
        let infos = |infos: &mut Vec<proto::ValueInfoProto>| {
            take(infos).into_iter().map(value_info).collect()
        };
        let mut seen = HashSet::new();
        if let Some(twice) = graph.input.iter().find(|info| !seen.insert(info.name())) {
            bail!("two inputs are named '{}'", twice.name());
        }
        let mut read = Graph {
            name: text(&mut graph.name),
            nodes: self.nodes(take(&mut graph.node))?,
            inputs: infos(&mut graph.input),
            outputs: infos(&mut graph.output),
            value_infos: infos(&mut graph.value_info),
            ..Graph::default()
        };
        for mut initializer in take(&mut graph.initializer) {
            let name = text(&mut initializer.name);
            // Each initializer borrows the source anew.
            let source = source
                .as_mut()
                .map(|source| &mut **source as &mut dyn ModelBytes);
            let stored = self
                .tensor(initializer, source)
                .with_context(|| format!("the tensor '{name}'"))?;
            ensure!(
                !read.initializers.contains_key(&name),
                "two initializers are named '{name}'"
            );
            read.initializers.insert(name, stored);
        }
        for mut initializer in take(&mut graph.sparse_initializer) {
            let name = initializer
                .values
                .as_mut()
                .map(|values| text(&mut values.name))
                .unwrap_or_default();
            let dense = self
                .sparse_tensor(initializer)
                .with_context(|| format!("the sparse initializer '{name}'"))?;
            ensure!(
                !read.initializers.contains_key(&name),
                "two initializers are named '{name}'"
            );
            read.set_constant(&name, dense);
        }
        Ok(Graph {
            rest: rest(&graph),
            ..read
        })
    }

    fn sparse_tensor(&mut self, proto: proto::SparseTensorProto) -> Result<Tensor> {
        let values = self.tensor(proto.values.context("it has no values")?, None)?;
        let indices = self.tensor(proto.indices.context("it has no indices")?, None)?;
        sparse::to_dense(&values.tensor, &indices.tensor, &shape_of(&proto.dims)?)
    }

    fn nodes(&mut self, nodes: Vec<proto::NodeProto>) -> Result<Vec<Node>> {
        let read = |mut node: proto::NodeProto| {
            let read = Node {
                name: text(&mut node.name),
                op_type: text(&mut node.op_type),
                domain: text(&mut node.domain),
                overload: text(&mut node.overload),
                inputs: take(&mut node.input),
                outputs: take(&mut node.output),
                ..Node::default()
            };
            let attributes = self
                .attributes(take(&mut node.attribute))
                .with_context(|| read.describe())?;
            Ok(Node {
                attributes,
                rest: rest(&node),
                ..read
            })
        };
        nodes.into_iter().map(read).collect()
    }

    fn attributes(&mut self, attributes: Vec<proto::AttributeProto>) -> Result<Vec<Attribute>> {
        let read = |mut attribute: proto::AttributeProto| {
            let name = text(&mut attribute.name);
            let value = self.attribute_value(&mut attribute)?;
            Ok(Attribute {
                name,
                value,
                rest: rest(&attribute),
            })
        };
        attributes.into_iter().map(read).collect()
    }

    fn attribute_value(&mut self, attribute: &mut proto::AttributeProto) -> Result<AttributeValue> {
        let reference = text(&mut attribute.ref_attr_name);
        if !reference.is_empty() {
            return Ok(AttributeValue::Reference(reference));
        }
        // A string attribute may hold any bytes. Those that are not UTF-8 stay encoded.
        let is_text = attribute
            .s
            .iter()
            .chain(&attribute.strings)
            .all(|bytes| str::from_utf8(bytes).is_ok());
        let decode = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap_or_default();
        let value = match attribute.r#type() {
            AttributeType::Int => AttributeValue::Int(attribute.i.take().unwrap_or_default()),
            AttributeType::Float => AttributeValue::Float(attribute.f.take().unwrap_or_default()),
            AttributeType::Ints => AttributeValue::Ints(take(&mut attribute.ints)),
            AttributeType::Floats => AttributeValue::Floats(take(&mut attribute.floats)),
            AttributeType::String if is_text => {
                AttributeValue::Text(decode(attribute.s.take().unwrap_or_default()))
            }
            AttributeType::Strings if is_text => AttributeValue::Texts(
                take(&mut attribute.strings)
                    .into_iter()
                    .map(decode)
                    .collect(),
            ),
            AttributeType::Tensor => {
                AttributeValue::Tensor(self.tensor(attribute.t.take().unwrap_or_default(), None)?)
            }
            AttributeType::Graph => self
                .graph(attribute.g.take().unwrap_or_default(), None)?
                .into(),
            _ => return Ok(AttributeValue::Other),
        };
        attribute.r#type = None;
        Ok(value)
    }

    /// Converts a tensor. With a `source`, its `raw_data` is a [`Span`] in that.
    pub fn tensor(
        &mut self,
        mut proto: proto::TensorProto,
        source: Option<&mut dyn ModelBytes>,
    ) -> Result<Stored> {
        let dtype = DType::from_onnx(proto.data_type.take().unwrap_or_default().into());
        let shape = shape_of(&take(&mut proto.dims))?;
        let raw = proto.raw_data.take();
        let (encoding, tensor) = if proto.data_location() == DataLocation::External {
            proto.data_location = None;
            let (tensor, file) = external::read(
                &take(&mut proto.external_data),
                self.path,
                self.loading,
                dtype,
                &shape,
            )?;
            if !self.files.contains(&file) {
                self.files.push(file);
            }
            (Encoding::External, tensor)
        } else {
            let typed = tensor::take_typed(&mut proto, dtype);
            inline_tensor(dtype, &shape, raw, typed, source)?
        };
        Ok(Stored {
            tensor,
            encoding,
            rest: rest(&proto),
        })
    }
}

/// Reads a tensor whose values are in the model's own file: from `raw`, unless that is missing, or
/// is empty beside values in a typed field.
fn inline_tensor(
    dtype: DType,
    shape: &[usize],
    raw: Option<Bytes>,
    typed: Vec<u8>,
    source: Option<&mut dyn ModelBytes>,
) -> Result<(Encoding, Tensor)> {
    match (raw, source) {
        (Some(raw), Some(source)) => {
            let span = Span::decode(raw);
            if span.length > 0 || typed.is_empty() {
                source.seek(SeekFrom::Start(span.start))?;
                return Ok((
                    Encoding::Raw,
                    Tensor::read(dtype, shape, source, span.length)?,
                ));
            }
        }
        (Some(raw), None) if !raw.is_empty() || typed.is_empty() => {
            return Ok((Encoding::Raw, Tensor::from_bytes(dtype, shape, &raw[..])?));
        }
        _ => {}
    }
    Ok((Encoding::Typed, Tensor::from_bytes(dtype, shape, typed)?))
}

/// Converts a value's declaration. Its type stays in `rest` too, because that can hold more than a
/// tensor's element type and shape.
fn value_info(mut info: proto::ValueInfoProto) -> ValueInfo {
    let (dtype, shape) = declared_type(&info);
    ValueInfo {
        name: text(&mut info.name),
        dtype,
        shape,
        rest: rest(&info),
    }
}

/// Returns the element type and the shape that a declaration gives, as [`ValueInfo`] holds them.
pub fn declared_type(info: &proto::ValueInfoProto) -> (Option<DType>, Option<Vec<Extent>>) {
    let Some(type_proto::Value::TensorType(tensor)) =
        info.r#type.as_ref().and_then(|kind| kind.value.as_ref())
    else {
        return (None, None);
    };
    // Some exporters write -1 or 0 for a size that varies.
    let extent = |dimension: &proto::tensor_shape_proto::Dimension| match &dimension.value {
        Some(dimension::Value::DimValue(size)) if *size > 0 => Extent::Fixed(*size as usize),
        Some(dimension::Value::DimParam(name)) if !name.is_empty() => Extent::Named(name.clone()),
        _ => Extent::Unknown,
    };
    let shape = tensor
        .shape
        .as_ref()
        .map(|shape| shape.dim.iter().map(extent).collect());
    (Some(DType::from_onnx(tensor.elem_type().into())), shape)
}
