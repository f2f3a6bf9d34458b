/// Decoding and assembling make many small allocations, which mimalloc serves faster than the C library does.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    viewkeeper::main()
}
