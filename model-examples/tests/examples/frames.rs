//! The frames that `qwen2_vl --video` finds in a folder.

use std::fs;

use anyhow::Result;

#[path = "../../examples/qwen2_vl/frames.rs"]
mod source;

/// The frames of a folder with these files, each of which starts as a PNG does.
fn frames(files: &str) -> Result<String> {
    let folder = tempfile::tempdir()?;
    fs::create_dir(folder.path().join("7.png"))?;
    fs::write(folder.path().join("README"), "no image")?;
    for name in files.split(' ') {
        fs::write(folder.path().join(name), b"\x89PNG\r\n\x1a\n")?;
    }
    let paths = source::frames(folder.path())?;
    let names = paths.iter().filter_map(|path| path.file_name()?.to_str());
    Ok(names.collect::<Vec<_>>().join(" "))
}

#[test]
fn frames_come_in_the_order_of_their_numbers() -> Result<()> {
    for ordered in [
        "9.png 10.png 011.JPG",
        "0.png 0.05.png 0.25.png 0.5.png 1.png 1.5.png 10.0.png",
        "t=1.75s.png t=2.0s.png t=2.25s.png t=2.5s.png",
        "take2.9.png take2.10.png take2.11.png",
        "clip.9.png clip.10.png",
        "frame9 frame10 frame10.5",
        "a.png b.png",
    ] {
        assert_eq!(frames(ordered)?, ordered);
    }
    Ok(())
}

#[test]
fn other_files_are_left_out() -> Result<()> {
    let files = "1.png 2.png Thumbs.db desktop.ini ._1.png 1.png.bak 2.png~ 1.txt";
    assert_eq!(frames(files)?, "1.png 2.png");
    Ok(())
}

#[test]
fn an_order_that_the_names_leave_open_is_refused() -> Result<()> {
    for (files, words) in [
        ("take2.5.png take2.25.png", "same number of digits"),
        ("1.png 1.jpg", "a number of its own"),
        ("1.png cover.jpg", "cover.jpg"),
        ("Thumbs.db", "without images"),
    ] {
        let error = frames(files).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    assert_eq!(frames("t2.25.png t2.05.png")?, "t2.05.png t2.25.png");
    Ok(())
}
