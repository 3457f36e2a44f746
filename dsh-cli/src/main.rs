//! The `dsh` program.

fn main() -> std::process::ExitCode {
    dsh_cli::Program::new().run()
}
