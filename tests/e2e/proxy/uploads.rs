//! Uploads of no stated length, which stream through the proxy to the real PDS.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::*;
use crate::harness::pds::Pds;

const MEGABYTE: usize = 1_000_000;
const CONFIG: &str = "
    writes = { bytes_burst = 210_000_000, bytes_per_hour = 1 }
    limits.max_blob_bytes = 150_000_000
";

/// Sends `megabytes` of a chunked upload, but not its end.
async fn start_upload(proxy: &Program, token: &str, encoding: &str, megabytes: usize) -> TcpStream {
    let head = format!(
        "POST {UPLOAD} HTTP/1.1\r\nhost: pds\r\nauthorization: Bearer {token}\r\n\
         content-type: video/mp4\r\ncontent-encoding: {encoding}\r\ntransfer-encoding: chunked\r\n\r\n"
    );
    let data = wire::encode(encoding, &encoding.as_bytes()[..4].repeat(MEGABYTE / 4));
    let chunk = [format!("{:x}\r\n", data.len()).as_bytes(), &data, b"\r\n"].concat();
    let mut stream = wire::send(&proxy.url, &[head.as_bytes()]).await;
    for _ in 0..megabytes {
        stream.write_all(&chunk).await.unwrap();
    }
    stream
}

async fn finish(mut upload: TcpStream) -> Option<u16> {
    upload.write_all(b"0\r\n\r\n").await.unwrap();
    wire::status(upload).await
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// The sizes of the blobs that the PDS has for its only account.
fn blobs(pds: &Pds) -> Vec<u32> {
    let store = files(pds.folder()).into_iter().find(|file| file.ends_with("store.sqlite"));
    let store = rusqlite::Connection::open(store.unwrap()).unwrap();
    let mut sizes = store.prepare("SELECT size FROM blob ORDER BY size").unwrap();
    sizes.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

/// The bytes of uploads on its disk, where it also leaves the start of one that broke off.
fn uploaded_bytes(pds: &Pds) -> u64 {
    let uploads =
        files(pds.folder()).into_iter().filter(|file| file.iter().any(|part| part == "tempt"));
    uploads.map(|file| file.metadata().unwrap().len()).sum()
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn an_upload_streams_in_little_memory_and_one_that_is_cut_off_never_becomes_a_blob() {
    let limit = [("ACCOUNTS", "1"), ("PDS_BLOB_UPLOAD_LIMIT", "150000000")];
    let (pds, proxy) = Pds::behind_proxy(CONFIG, &limit);
    let account = &pds.accounts[0];
    let upload = async |encoding, megabytes| {
        start_upload(&proxy, &account.access_jwt, encoding, megabytes).await
    };
    let before = proxy.memory("VmHWM");

    let dropped = upload("identity", 20).await;
    until("the PDS has begun to store it", async || uploaded_bytes(&pds) > 0).await;
    drop(dropped);
    assert_eq!(finish(upload("identity", 100).await).await, Some(200));
    assert_eq!(finish(upload("gzip", 60).await).await, Some(200));
    // The budget runs out on the way.
    assert_eq!(finish(upload("identity", 60).await).await, Some(429));

    assert_eq!(blobs(&pds), [60_000_000, 100_000_000]);
    let (on_disk, charged) = (uploaded_bytes(&pds), spent(&proxy, &account.did).await.1);
    assert!(on_disk <= charged, "{on_disk} bytes are on disk, and {charged} were charged");
    let added = proxy.memory("VmHWM") - before;
    println!("the uploads added {} KiB", added >> 10);
    assert!(added < 10 << 20);
}
