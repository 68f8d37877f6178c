//! ONNX Runtime's training checkpoints. Each is a FlatBuffer with these tables, whose fields are in slot order:
//!
//! | Table | Fields |
//! |---|---|
//! | root | version, module, optimizer groups, property bag |
//! | module | trainable tensors, frozen tensors, is nominal, has external data |
//! | tensor | name, doc string, sizes, ONNX type, bytes, strings, offset in `<path>.data` (-1 if absent) |
//! | group | name, completed steps, initial learning rate, states |
//! | state | the parameter's name, its moments as the tensors `momentum0` and `momentum1` |
//! | property bag | lists of int64, float32 and text properties, each a name and a value |

mod read;
mod table;
mod write;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use qat_graph::Tensor;

use crate::Property;

const IDENTIFIER: &str = "ODTC";
/// That of onnxruntime-training 1.19. Version 1 lacks only the later fields.
const VERSION: i32 = 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OrtCheckpoint {
    pub trainable: Vec<(String, Tensor)>,
    pub frozen: Vec<(String, Tensor)>,
    /// Completed updates. It is stored only with the moments.
    pub step: u64,
    pub moments: BTreeMap<String, Vec<Tensor>>,
    pub properties: BTreeMap<String, Property>,
}

fn data_file(checkpoint: &Path) -> PathBuf {
    checkpoint.with_added_extension("data")
}

#[cfg(test)]
mod tests {
    use qat_graph::DType;

    use super::*;

    fn sample() -> OrtCheckpoint {
        let weight = Tensor::from_f32(&[2, 1], vec![0.5, -1.0]);
        let properties =
            [("a", Property::Int(-3)), ("b", Property::Float("0.25".into())), ("c", Property::Text("é".into()))];
        OrtCheckpoint {
            trainable: vec![("w".into(), weight.clone())],
            frozen: vec![("f".into(), Tensor::zeros(DType::Int8, &[3])), ("s".into(), Tensor::scalar(2.0))],
            step: 7,
            moments: [("w".into(), vec![weight.clone(), Tensor::zeros(DType::Float32, &[2, 1])])].into(),
            properties: properties.map(|(name, value)| (name.to_owned(), value)).into(),
        }
    }

    #[test]
    fn a_checkpoint_comes_back_whole_with_or_without_external_data() {
        let folder = tempfile::tempdir().unwrap();
        for (name, most_inline) in [("inline", usize::MAX), ("external", 60)] {
            sample().save_within(&folder.path().join(name), most_inline).unwrap();
            assert_eq!(OrtCheckpoint::load(&folder.path().join(name)).unwrap(), sample());
        }
        assert!(folder.path().join("external.data").exists() && !folder.path().join("inline.data").exists());
    }

    #[test]
    fn damage_never_panics_and_a_cut_never_changes_a_value() {
        let bytes = sample().encode(None);
        for at in 0..bytes.len() {
            assert!(OrtCheckpoint::from_bytes(&bytes[..at], None).ok().is_none_or(|read| read == sample()), "at {at}");
            for value in [0, 1, 0x7f, 0x80, 0xff] {
                let mut changed = bytes.clone();
                changed[at] = value;
                _ = OrtCheckpoint::from_bytes(&changed, None);
            }
        }
    }
}
