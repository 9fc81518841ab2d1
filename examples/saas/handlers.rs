//! The endpoints. Each organisation has projects, which hold named items and files.

use std::io;

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::{Path, State, rejection::JsonRejection},
    http::StatusCode,
    response::IntoResponse,
    routing::{get, put},
};
use data_encoding::HEXLOWER;
use didbot_serve::write_meter::Spent;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use tokio::{fs::File, io::AsyncWriteExt};

use crate::{auth::Caller, db::Db, problem::Problem};

pub(crate) fn router(db: Db) -> Router {
    Router::new()
        .route("/v1/projects/{project}/items", get(list_items).post(add_items).delete(delete_items))
        .route("/v1/projects/{project}/files/{*name}", put(upload))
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

/// It costs 1 op, and the file's bytes as they arrive. If the meter cuts the body off, the part that
/// was written is deleted, and the caller gets the meter's refusal.
async fn upload(
    Caller { org, .. }: Caller,
    State(db): State<Db>,
    Path((project, name)): Path<(String, String)>,
    body: Body,
) -> Result<StatusCode, Problem> {
    let (file, temporary) = NamedTempFile::new_in(&db.files)?.into_parts();
    let (mut file, mut chunks) = (File::from_std(file), body.into_data_stream());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| Problem::new(StatusCode::BAD_REQUEST, error))?;
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    // The caller chose the name, so it must not become a path.
    let id = HEXLOWER.encode(&Sha256::digest(json!([org, project, name]).to_string()));
    temporary.persist(db.files.join(id)).map_err(io::Error::from)?;
    Ok(StatusCode::NO_CONTENT)
}

/// A read is free, unless `meter.toml` lists it.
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
