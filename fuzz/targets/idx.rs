//! Reads arbitrary bytes as an IDX file, the format of MNIST, which may fail but must not panic.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = qat_data::read_idx(bytes);
});
