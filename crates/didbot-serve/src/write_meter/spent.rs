/// What a call really cost, once that is known. What is not named stays as it was charged.
///
/// Hand it to [`Permit::settle`](super::Permit::settle), or put it into a response's extensions.
///
/// ```
/// # use didbot_serve::write_meter::Spent;
/// use axum::{Extension, response::IntoResponse};
///
/// # fn delete_old_rows() -> usize { 11 }
/// async fn clean_up() -> impl IntoResponse {
///     let rows = delete_old_rows();
///     (Extension(Spent::ops(rows)), format!("{rows} rows deleted"))
/// }
/// ```
///
/// If a caller hangs up, the server drops the handler, and the first charge stands. To settle
/// regardless, add a layer after the meter that runs each request with `tokio::spawn`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Spent {
    pub(super) ops: Option<u64>,
    pub(super) bytes: Option<u64>,
}

impl Spent {
    /// The call cost so many ops.
    ///
    /// It takes any integer type, since databases count rows in several. A negative count, which
    /// some give for "unknown", leaves the ops as they were charged.
    pub fn ops(ops: impl TryInto<u64>) -> Self {
        Self { ops: ops.try_into().ok(), bytes: None }
    }

    /// The call cost so many bytes.
    pub fn bytes(bytes: u64) -> Self {
        Self { ops: None, bytes: Some(bytes) }
    }

    /// It also cost so many bytes.
    pub fn with_bytes(self, bytes: u64) -> Self {
        Self { bytes: Some(bytes), ..self }
    }
}
