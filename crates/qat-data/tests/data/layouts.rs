//! Inputs that are no batch, and labels that do not count.

use qat_data::{Dataset, ModelConfig};
use qat_graph::DType::{Float32, Int64, UInt8};
use qat_graph::Tensor;

use crate::arrays::{named, npz};
use crate::{assert_error, counting, declared, folder, input, options, runs};

#[test]
fn a_setting_serves_all_samples() {
    let x = counting(Float32, &[3, 2]);
    let scales = counting(Float32, &[3]);
    let inputs = [
        declared("scales", Float32, "3"),
        declared("x", Float32, "n 2"),
    ];
    let data = named(&[("x", x.clone()), ("scales", scales.clone())]);
    assert_eq!(runs(&data, &inputs).unwrap(), [[scales, x.clone()]]);

    let too_long = named(&[("x", x), ("scales", counting(Float32, &[5]))]);
    assert_error(
        runs(&too_long, &inputs),
        &["'scales' has shape [5]", "needs [3]"],
    );
}

#[test]
fn samples_share_a_run_where_their_timesteps_are_equal() {
    let data = named(&[
        ("x", counting(Float32, &[3, 2])),
        ("t", Tensor::vector(&[7, 7, 9])),
    ]);
    for (shape, sizes) in [("", &[][..]), ("1", &[1])] {
        let inputs = [declared("x", Float32, "n 2"), declared("t", Int64, shape)];
        let step = |value| Tensor::from_i64(sizes, vec![value]);
        let last = Tensor::from_f32(&[1, 2], vec![4.0, 5.0]);
        assert_eq!(
            runs(&data, &inputs).unwrap(),
            [[counting(Float32, &[2, 2]), step(7)], [last, step(9)]]
        );
    }
}

#[test]
fn a_state_is_given_as_declared_or_with_its_samples_first() {
    let inputs = [
        declared("x", Float32, "batch 1"),
        declared("state", Int64, "2 batch 1"),
    ];
    let as_declared = Tensor::from_i64(&[2, 3, 1], vec![0, 2, 4, 1, 3, 5]);
    let forms = [
        as_declared.clone(),
        counting(Int64, &[3, 2, 1]),
        counting(Int64, &[3, 2, 1, 1]),
    ];
    for state in forms {
        let x = counting(Float32, &[3, 1]);
        let data = named(&[("x", x.clone()), ("state", state)]);
        assert_eq!(runs(&data, &inputs).unwrap(), [[x, as_declared.clone()]]);
    }
}

#[test]
fn samples_without_a_batch_axis_run_alone() {
    let data = named(&[
        ("x", counting(Int64, &[2, 3])),
        ("labels", Tensor::vector(&[4, 5])),
    ]);
    let inputs = [declared("x", Int64, "3"), declared("labels", Int64, "")];
    let run = |x: &[i64], label| [Tensor::vector(x), Tensor::from_i64(&[], vec![label])];
    assert_eq!(
        runs(&data, &inputs).unwrap(),
        [run(&[0, 1, 2], 4), run(&[3, 4, 5], 5)]
    );
}

#[test]
fn void_labels_are_ignored_in_memory_on_disk_and_by_later_commands() {
    for (dtype, void) in [(UInt8, 255), (Int64, -1), (Float32, 255)] {
        let x = Tensor::from_i64(&[2, 2], vec![void; 4]);
        let masks = Tensor::from_i64(&[2, 2], vec![0, void, void, 3]).cast(dtype);
        let arrays = npz(&[("x".into(), x.clone()), ("labels".into(), masks)]);
        let files = folder(&[("d.npz", &arrays)]);
        let path = files.path().join("d.npz");
        let inputs = [input("x", Int64, &[2]), input("labels", Int64, &[2])];
        let wanted = [[x, Tensor::from_i64(&[2, 2], vec![0, -100, -100, 3])]];
        for most_loaded_bytes in [0, u64::MAX] {
            let given = options(|options| {
                options.ignored_labels = vec![void];
                options.most_loaded_bytes = most_loaded_bytes;
            });
            let data = Dataset::open_for(&path, &given, &ModelConfig::default()).unwrap();
            assert_eq!(runs(&data, &inputs).unwrap(), wanted);
            let later = Dataset::open_for(&path, &options(|_| {}), &data.model_config()).unwrap();
            assert_eq!(runs(&later, &inputs).unwrap(), wanted);
            let checksum = |data: &Dataset| data.select(&inputs).unwrap().checksum().unwrap();
            assert_ne!(checksum(&data), checksum(&Dataset::open(&path).unwrap()));
        }
    }
}
