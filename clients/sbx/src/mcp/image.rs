//! Returns a file that `read_file` finds to be an image as one. Only its header and its end are looked at.

use imagesize::{ImageSize, ImageType};
use sandboxd_client::Result;
use sandboxd_protocol::{Encoding, Error};
use serde_json::{Value, json};

use super::call::Params;
use super::toolbox::{Limits, Toolbox, add_note};

/// A provider fails every later request of a conversation that has an image which it refuses. So these are within the
/// lowest limits among them: 5 MB of base64, and 8,000 pixels.
const MOST_BYTES: usize = 3 << 20;
const MOST_PIXELS_A_SIDE: usize = 8000;

/// If `page` is the start of an image, makes it describe the whole file, and returns that as a block of content.
pub async fn take(toolbox: &Toolbox, call: &Params, page: &mut Value, limits: &Limits) -> Result<Option<Value>> {
    let given = |key| call.arguments.get(key).unwrap_or(&Value::Null);
    let is_start = given("offset").as_u64().unwrap_or(0) == 0 && given("start_line").as_u64().unwrap_or(1) == 1;
    let is_binary = page["content"].as_str().is_some_and(|text| text.contains(['\0', char::REPLACEMENT_CHARACTER]));
    let Some(path) = given("path").as_str().filter(|_| call.name == "read_file" && is_start && is_binary) else {
        return Ok(None);
    };
    let file = toolbox.read_bytes(path, MOST_BYTES, limits).await?;
    let bytes = Encoding::Base64.decode("content", file.content.clone())?;
    let (mime_type, has_end) = match imagesize::image_type(&bytes) {
        Ok(ImageType::Png) => ("image/png", bytes.windows(8).any(|it| it == b"IEND\xae\x42\x60\x82")),
        Ok(ImageType::Jpeg) => ("image/jpeg", bytes.windows(2).any(|it| it == b"\xff\xd9")),
        Ok(ImageType::Gif) => ("image/gif", bytes.ends_with(b"\0;")),
        Ok(ImageType::Webp) => ("image/webp", webp_has_end(&bytes)),
        _ => return Ok(None),
    };
    let too_large = |size| {
        Error::limit(format!(
            "this {mime_type} has {size}, and an image is shown up to {MOST_BYTES} bytes and {MOST_PIXELS_A_SIDE} pixels \
             a side; make a smaller copy, and read that"
        ))
    };
    if file.truncated {
        return Err(too_large(format!("{} bytes", file.size)).into());
    }
    // What only begins like an image is a file like any other.
    let Ok(ImageSize { width: width @ 1.., height: height @ 1.. }) = imagesize::blob_size(&bytes) else {
        return Ok(None);
    };
    if !has_end {
        add_note(page, &format!("It begins as an {mime_type} but lacks the end of one, so it is not shown."));
        return Ok(None);
    } else if width.max(height) > MOST_PIXELS_A_SIDE {
        return Err(too_large(format!("{width}x{height} pixels")).into());
    }
    *page = serde_json::to_value(&file)?;
    let data = std::mem::replace(&mut page["content"], "".into());
    page["note"] = format!("It is an {mime_type} of {width}x{height} pixels, which follows.").into();
    Ok(Some(json!({ "type": "image", "mimeType": mime_type, "data": data })))
}

/// After `RIFF` comes the length of all that follows it.
fn webp_has_end(bytes: &[u8]) -> bool {
    let length = bytes.get(4..).and_then(<[u8]>::split_first_chunk);
    length.is_some_and(|(length, rest)| u32::from_le_bytes(*length) as usize <= rest.len())
}
