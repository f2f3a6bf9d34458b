fn main(){viewkeeper::main()}
