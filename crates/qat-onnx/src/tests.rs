//! Tests of reading and writing whole models.

use std::path::PathBuf;

use qat_graph::{DType, Encoding};

use super::*;

/// Returns the folder of models that real exporters and quantizers wrote.
fn corpus() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/corpus")
}

/// Returns a model that has these initializers, and no nodes.
fn model_with(initializer: Vec<proto::TensorProto>) -> proto::ModelProto {
    proto::ModelProto {
        ir_version: Some(10),
        opset_import: vec![proto::OperatorSetIdProto {
            domain: Some(String::new()),
            version: Some(21),
        }],
        graph: Some(proto::GraphProto {
            initializer,
            ..Default::default()
        }),
        ..Default::default()
    }
}

/// Returns a vector of `count` elements whose values are still missing.
fn tensor(name: &str, dtype: DType, count: i64) -> proto::TensorProto {
    proto::TensorProto {
        name: Some(name.into()),
        data_type: Some(dtype.to_onnx()),
        dims: vec![count],
        ..Default::default()
    }
}

#[test]
fn corpus_models_are_written_back_as_they_were() {
    let cases: Vec<_> = fs::read_dir(corpus())
        .unwrap()
        .map(|case| case.unwrap().path().join("model.onnx"))
        .collect();
    assert!(cases.len() >= 20);
    for path in cases {
        let encoded = encode(&read(&path).unwrap(), "unused").unwrap();
        if encoded.data.is_none() {
            let mut original = proto::ModelProto::decode(&*fs::read(&path).unwrap()).unwrap();
            // An absent domain and an empty one mean the same.
            for import in &mut original.opset_import {
                import.domain.get_or_insert_default();
            }
            assert!(
                original.encode_to_vec() == encoded.model,
                "{}",
                path.display()
            );
        }
    }
}

#[test]
fn external_data_survives_under_a_new_name() {
    let model = read(&corpus().join("external_data/model.onnx")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    assert!(
        model
            .graph
            .initializers
            .values()
            .any(|stored| stored.encoding == Encoding::External)
    );
    let encoded = encode(&model, "weights.bin").unwrap();
    let path = folder.path().join("copy.onnx");
    fs::write(&path, &encoded.model).unwrap();
    assert!(
        format!("{:#}", read(&path).unwrap_err())
            .contains("weights.bin; keep that file beside the model")
    );
    assert!(
        format!("{:#}", from_bytes(&encoded.model).unwrap_err())
            .contains("load the model by its path")
    );
    fs::write(folder.path().join("weights.bin"), encoded.data.unwrap()).unwrap();
    assert_eq!(read(&path).unwrap(), model);

    fs::write(&path, encode(&model, "../weights.bin").unwrap().model).unwrap();
    assert!(format!("{:#}", read(&path).unwrap_err()).contains("outside the model's folder"));
}

#[test]
fn typed_fields_and_unmodelled_ones_survive() {
    let mut proto = model_with(vec![
        proto::TensorProto {
            int32_data: vec![-128, 5],
            ..tensor("int8", DType::Int8, 2)
        },
        proto::TensorProto {
            int32_data: vec![0xf1, 0x02],
            ..tensor("int4", DType::Int4, 3)
        },
        proto::TensorProto {
            int32_data: vec![0xbc00],
            ..tensor("half", DType::Float16, 1)
        },
        proto::TensorProto {
            uint64_data: vec![u32::MAX.into()],
            ..tensor("uint32", DType::UInt32, 1)
        },
        proto::TensorProto {
            double_data: vec![0.1],
            doc_string: Some("note".into()),
            ..tensor("double", DType::Float64, 1)
        },
        proto::TensorProto {
            string_data: vec![b"word".into()],
            ..tensor("text", DType::Other(8), 1)
        },
    ]);
    proto.metadata_props.push(proto::StringStringEntryProto {
        key: Some("author".into()),
        value: Some("x".into()),
    });
    let model = from_bytes(&proto.encode_to_vec()).unwrap();
    let values = ["int8", "int4", "half", "uint32", "double"]
        .map(|name| model.graph.constant(name).unwrap().to_f64());
    assert_eq!(
        values.concat(),
        [-128.0, 5.0, 1.0, -1.0, 2.0, -1.0, u32::MAX.into(), 0.1]
    );
    assert_eq!(encode(&model, "").unwrap().model, proto.encode_to_vec());
}

#[test]
fn bad_files_are_refused_with_their_cause() {
    let error = |bytes: &[u8]| format!("{:#}", from_bytes(bytes).unwrap_err());
    let whole = fs::read(corpus().join("ort_defaults/model.onnx")).unwrap();
    for bytes in [
        &b""[..],
        b"PK\x03\x04 a zip file",
        &whole[..whole.len() / 2],
    ] {
        assert!(error(bytes).contains("not an ONNX model"));
    }
    let short = model_with(vec![proto::TensorProto {
        float_data: vec![1.0],
        ..tensor("w", DType::Float32, 2)
    }]);
    assert!(error(&short.encode_to_vec()).contains("the tensor 'w': it holds 4 bytes"));
    let future = proto::ModelProto {
        ir_version: Some(99),
        ..model_with(Vec::new())
    };
    assert!(error(&future.encode_to_vec()).contains("IR version is 99"));
}

#[test]
fn a_sparse_initializer_is_read_as_its_dense_tensor() {
    let read = |dims: Vec<i64>, positions: Vec<i64>| {
        let values = proto::TensorProto {
            float_data: vec![1.5, -2.0],
            ..tensor("w", DType::Float32, 2)
        };
        let indices = proto::TensorProto {
            dims,
            int64_data: positions,
            ..tensor("", DType::Int64, 0)
        };
        let sparse = proto::SparseTensorProto {
            values: Some(values),
            indices: Some(indices),
            dims: vec![2, 3],
        };
        let mut model = model_with(Vec::new());
        model
            .graph
            .as_mut()
            .unwrap()
            .sparse_initializer
            .push(sparse);
        from_bytes(&model.encode_to_vec())
            .map(|model| model.graph.constant("w").unwrap().to_f32().into_owned())
    };
    let dense = [0.0, 1.5, 0.0, 0.0, 0.0, -2.0];
    assert_eq!(read(vec![2], vec![1, 5]).unwrap(), dense);
    assert_eq!(read(vec![2, 2], vec![0, 1, 1, 2]).unwrap(), dense);
    let error = format!("{:#}", read(vec![2, 2], vec![0, 1, 0, 3]).unwrap_err());
    assert!(
        error.contains("sparse initializer 'w': its index [0, 3] lies outside"),
        "{error}"
    );
}
