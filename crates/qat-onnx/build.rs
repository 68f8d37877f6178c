//! Compiles ONNX's schema with protox, so that the build needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/onnx-ml.proto");
    let descriptors = protox::compile(["onnx-ml.proto"], ["proto"])?;
    // `Bytes` lets a tensor's data be a view of the file instead of a copy.
    let mut config = prost_build::Config::new();
    config.bytes([".onnx.TensorProto.raw_data"]).disable_comments(["."]).compile_fds(descriptors)?;
    Ok(())
}
