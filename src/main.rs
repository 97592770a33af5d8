fn main() -> std::process::ExitCode {
    nightload::cli::main()
}
