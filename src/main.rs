fn main() -> std::process::ExitCode {
    agentnode::main()
}
