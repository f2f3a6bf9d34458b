fn main() -> std::process::ExitCode {
    viewkeeper::main()
}
