//! The command `qat-gen`.

fn main() -> std::process::ExitCode {
    qat_cli::generate_main()
}
