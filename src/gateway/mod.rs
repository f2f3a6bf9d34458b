//! The HTTP gateway.

pub async fn run(
    _env: &crate::settings::Env,
    _pipeline: std::sync::Arc<crate::pipeline::Pipeline>,
) -> crate::error::Result<()> {
    Ok(())
}
