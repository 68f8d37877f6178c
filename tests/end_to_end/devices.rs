//! Tests of choosing, listing and checking devices, which run in any build.

use crate::support::Scratch;

#[test]
fn a_missing_device_is_an_error_with_its_remedy() {
    let scratch = Scratch::generated();
    let remedy = if cfg!(feature = "cuda") {
        "NVIDIA GPU"
    } else {
        "build with --features cuda"
    };
    for command in [
        "qat eval a --data batch.npz",
        "qat train a --data batch.npz",
        "qat selftest",
    ] {
        scratch.fails(
            &format!("{command} --device cuda:99"),
            &["cannot use the device cuda:99", remedy],
        );
    }
    if !cfg!(feature = "wgpu") {
        scratch.fails(
            "qat eval a --data batch.npz --device wgpu",
            &["build with --features wgpu"],
        );
    }
}

#[test]
fn auto_takes_the_device_that_the_list_marks_and_says_so() {
    let scratch = Scratch::generated();
    let listed = scratch.json("qat devices --json");
    let listed = listed.as_array().unwrap();
    assert!(
        listed
            .iter()
            .any(|device| device["id"] == "cpu" && device["available"] == true)
    );
    let defaults: Vec<_> = listed
        .iter()
        .filter(|device| device["default"] == true)
        .collect();
    let [default] = defaults[..] else {
        panic!("{listed:?}")
    };
    assert!(
        !default["description"]
            .as_str()
            .unwrap()
            .contains("llvmpipe")
    );

    let said = String::from_utf8(
        scratch
            .call("qat eval a --data batch.npz --device auto")
            .stderr,
    )
    .unwrap();
    assert!(
        said.contains(&format!("device: {} (", default["id"].as_str().unwrap())),
        "{said}"
    );
}

#[test]
fn the_self_test_passes() {
    let test = Scratch::new().json("qat selftest --json");
    assert!(
        test["passed"] == true && test["checks"].as_array().unwrap().len() > 30,
        "{test}"
    );
}

#[test]
#[cfg(not(feature = "mpi"))]
fn without_mpi_one_of_several_ranks_refuses_to_train() {
    let scratch = Scratch::generated();
    let as_rank = |line: &str, alone: &str| {
        scratch
            .command(line)
            .envs([("OMPI_COMM_WORLD_SIZE", "2"), ("QAT_ALONE", alone)])
            .output()
            .unwrap()
    };
    let before = crate::support::files(&scratch.path(""));
    for line in [
        "qat train a --data batch.npz",
        "qat finetune model.onnx --data batch.npz --out tuned.onnx",
    ] {
        let output = as_rank(line, "0");
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && message.contains("--features mpi"),
            "{message}"
        );
    }
    assert!(as_rank("qat eval a --data batch.npz", "0").status.success());
    assert!(crate::support::files(&scratch.path("")) == before);
    assert!(
        as_rank("qat train a --data batch.npz", "1")
            .status
            .success()
    );
}
