//! ONNX Runtime's training checkpoints, which are FlatBuffers. The module `slots` has their schema.

mod read;
mod slots;
mod table;
mod write;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use qat_graph::Tensor;

use crate::header::Property;

/// The four bytes by which a FlatBuffer names its schema.
const IDENTIFIER: &str = "ODTC";
/// The version that onnxruntime-training 1.19 writes. Version 1 lacks only the later fields.
const VERSION: i32 = 2;

/// The contents of one of ONNX Runtime's checkpoints.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OrtCheckpoint {
    /// The parameters that train, with their names.
    pub trainable: Vec<(String, Tensor)>,
    /// The parameters that do not train, with their names.
    pub frozen: Vec<(String, Tensor)>,
    /// Whether the parameters are only names and types, as empty tensors.
    pub is_nominal: bool,
    /// The number of completed updates. It is stored only with the moments.
    pub step: u64,
    /// The optimizer's moments of each parameter, by the parameter's name.
    pub moments: BTreeMap<String, Vec<Tensor>>,
    /// The values that the user has stored, by name.
    pub properties: BTreeMap<String, Property>,
}

impl OrtCheckpoint {
    /// Returns the nominal checkpoint with these parameters.
    pub fn to_nominal(&self) -> Self {
        let emptied = |tensors: &[(String, Tensor)]| {
            let empty = |(name, tensor): &(String, Tensor)| {
                (name.clone(), Tensor::zeros(tensor.dtype(), &[0]))
            };
            tensors.iter().map(empty).collect()
        };
        Self {
            trainable: emptied(&self.trainable),
            frozen: emptied(&self.frozen),
            is_nominal: true,
            ..Self::default()
        }
    }
}

/// Returns where a checkpoint's external data lies.
fn data_file(checkpoint: &Path) -> PathBuf {
    checkpoint.with_added_extension("data")
}

#[cfg(test)]
mod tests {
    use qat_graph::DType;

    use super::*;

    fn sample() -> OrtCheckpoint {
        let weight = Tensor::from_f32(&[2, 1], vec![0.5, -1.0]);
        let properties = [
            ("a", Property::Int(-3)),
            ("b", Property::Float("0.25".into())),
            ("c", Property::Text("é".into())),
        ];
        OrtCheckpoint {
            trainable: vec![("w".into(), weight.clone())],
            frozen: vec![
                ("f".into(), Tensor::zeros(DType::Int8, &[3])),
                ("s".into(), Tensor::scalar(2.0)),
            ],
            is_nominal: false,
            step: 7,
            moments: [(
                "w".into(),
                vec![weight.clone(), Tensor::zeros(DType::Float32, &[2, 1])],
            )]
            .into(),
            properties: properties
                .map(|(name, value)| (name.to_owned(), value))
                .into(),
        }
    }

    #[test]
    fn a_checkpoint_comes_back_whole_with_or_without_external_data() {
        let folder = tempfile::tempdir().unwrap();
        for (name, max_inline) in [("inline", usize::MAX), ("external", 60)] {
            sample()
                .staged_within(&folder.path().join(name), max_inline)
                .and_then(crate::Staging::commit)
                .unwrap();
            assert_eq!(
                OrtCheckpoint::load(&folder.path().join(name)).unwrap(),
                sample()
            );
        }
        assert!(
            folder.path().join("external.data").exists()
                && !folder.path().join("inline.data").exists()
        );
    }

    #[test]
    fn a_nominal_checkpoint_comes_back_whole() {
        let bytes = sample().to_nominal().encode(write::Placement::Nowhere);
        let read = OrtCheckpoint::from_bytes(&bytes, None).unwrap();
        assert_eq!(read, sample().to_nominal());
    }

    #[test]
    fn damage_never_panics_and_a_cut_never_changes_a_value() {
        let bytes = sample().encode(write::Placement::Inline);
        for at in 0..bytes.len() {
            if let Ok(read) = OrtCheckpoint::from_bytes(&bytes[..at], None) {
                assert_eq!(read, sample(), "at {at}");
            }
            for value in [0, 1, 0x7f, 0x80, 0xff] {
                let mut changed = bytes.clone();
                changed[at] = value;
                _ = OrtCheckpoint::from_bytes(&changed, None);
            }
        }
    }
}
