fn main() {
    viewkeeper::main()
}
