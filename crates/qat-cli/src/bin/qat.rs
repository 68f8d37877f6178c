//! The command `qat`.

fn main() -> std::process::ExitCode {
    qat_cli::main()
}
