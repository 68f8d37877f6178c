//! Keeps `proto/onnx.rs` what prost generates from ONNX's schema. With `QAT_UPDATE_DOCS=1` the test
//! rewrites it.
//!
//! A build script could do this, but every first build would then compile the generators.

use std::fs;
use std::path::Path;

/// Returns the Rust code for the schema in `folder`. protox parses it, so no `protoc` is needed.
fn generate(folder: &Path) -> String {
    let descriptors = protox::compile(["onnx-ml.proto"], [folder]).unwrap();
    let out = tempfile::tempdir().unwrap();
    prost_build::Config::new()
        // `Bytes` lets a tensor's data be a view of the file instead of a copy.
        .bytes([".onnx.TensorProto.raw_data"])
        .disable_comments(["."])
        .out_dir(out.path())
        .compile_fds(descriptors)
        .unwrap();
    fs::read_to_string(out.path().join("onnx.rs")).unwrap()
}

#[test]
fn the_generated_messages_are_current() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("proto");
    let path = folder.join("onnx.rs");
    let generated = generate(&folder);
    if std::env::var_os("QAT_UPDATE_DOCS").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    let written = fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    assert!(
        written == generated,
        "proto/onnx.rs is stale; run `QAT_UPDATE_DOCS=1 cargo test`"
    );
}
