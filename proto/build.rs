//! Compiles the internal .proto file in pure Rust, so that building needs no `protoc`.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=bulkhead");
    let internal = protox::compile(["bulkhead/internal/v1/internal.proto"], ["."])?;
    tonic_prost_build::configure()
        .bytes(".")
        .boxed(".bulkhead.internal.v1.Order.Dispatch.dispatch")
        .compile_fds(internal)?;
    Ok(())
}
