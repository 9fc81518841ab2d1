//! The endpoints. Each organisation has projects, which hold named items and files.

use axum::{
    Extension, Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, Path, State, rejection::JsonRejection},
    http::StatusCode,
    response::IntoResponse,
    routing::{get, put},
};
use didbot_serve::write_meter::Spent;
use serde::Deserialize;
use serde_json::json;

use crate::{auth::Caller, db::Db, problem::Problem};

pub(crate) fn router(db: Db) -> Router {
    Router::new()
        .route("/v1/projects/{project}/items", get(list_items).post(add_items).delete(delete_items))
        // axum has a limit of its own, which must agree with `max_bytes` in `meter.toml`.
        .route(
            "/v1/projects/{project}/files/{*name}",
            put(upload).layer(DefaultBodyLimit::max(8 << 20)),
        )
        .with_state(db)
}

#[derive(Deserialize)]
struct NewItems {
    items: Vec<String>,
}

/// The meter has charged for every item. Those that were already there are given back.
async fn add_items(
    Caller { org, .. }: Caller,
    State(db): State<Db>,
    Path(project): Path<String>,
    body: Result<Json<NewItems>, JsonRejection>,
) -> Result<impl IntoResponse, Problem> {
    let Json(NewItems { items }) = body?;
    let rows = db.run(move |db| {
        let mut insert = db.prepare("INSERT OR IGNORE INTO items VALUES (?, ?, ?)")?;
        items.iter().map(|name| insert.execute((org, &project, name))).sum()
    });
    let rows: usize = rows.await?;
    Ok((Extension(Spent::ops(rows)), Json(json!({ "added": rows }))))
}

/// The meter has charged 1 op. If the rows cost more than is left, later writes wait out the debt.
async fn delete_items(
    Caller { org, .. }: Caller,
    State(db): State<Db>,
    Path(project): Path<String>,
) -> Result<impl IntoResponse, Problem> {
    let delete = "DELETE FROM items WHERE org = ? AND project = ?";
    let rows = db.run(move |db| db.execute(delete, (org, project))).await?;
    Ok((Extension(Spent::ops(rows)), Json(json!({ "deleted": rows }))))
}

/// Its cost is known beforehand: 1 op, and the file's bytes.
async fn upload(
    Caller { org, .. }: Caller,
    State(db): State<Db>,
    Path((project, name)): Path<(String, String)>,
    content: Bytes,
) -> Result<StatusCode, Problem> {
    let insert = "INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?)";
    db.run(move |db| db.execute(insert, (org, project, name, &content[..]))).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// `meter.toml` does not name this route, so it is free.
async fn list_items(
    Caller { org, .. }: Caller,
    State(db): State<Db>,
    Path(project): Path<String>,
) -> Result<impl IntoResponse, Problem> {
    let items = db.run(move |db| {
        let select = "SELECT name FROM items WHERE org = ? AND project = ? ORDER BY name";
        db.prepare(select)?.query_map((org, project), |row| row.get(0))?.collect()
    });
    let items: Vec<String> = items.await?;
    Ok(Json(json!({ "items": items })))
}
