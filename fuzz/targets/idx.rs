#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = qat_data::read_idx(bytes);
});
