//! The `onceward` command.

fn main() -> std::process::ExitCode {
    onceward_cli::run()
}
