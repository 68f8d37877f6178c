//! The command `qat`.

#[global_allocator]
static ALLOCATOR: qat_cli::Allocator = qat_cli::Allocator;

fn main() -> std::process::ExitCode {
    qat_cli::main(std::env::args_os().collect()).into()
}
