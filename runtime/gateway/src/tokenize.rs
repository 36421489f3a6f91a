//! Text to tokens and back, for a client that generates nothing.

use crate::checks::check_tokens;
use crate::chosen_model::ChosenModel;
use crate::error::{Error, require};
use crate::limits;
use crate::request::Input;

/// For a client that only counts tokens, so they may be longer than the context.
pub fn tokenize(inputs: Vec<Input>, add_special_tokens: bool, model: &ChosenModel) -> Result<Vec<Vec<u32>>, Error> {
    let mut room = limits::CONVERTED_TOKENS;
    let each = |input| {
        let language = &model.language;
        let encode = |text: &str, adds| language.encode(text, adds, room).map_err(|it| Error::invalid("prompt", it));
        let tokens = match input {
            Input::Tokens(_) => return Err(Error::invalid("prompt", "prompt must be text")),
            Input::Text(text) => encode(&text, add_special_tokens)?,
            Input::Chat(mut chat) => {
                let prompt = language.chat()?.render(&mut chat, language.images.as_ref().ok())?;
                let mut tokens = encode(&prompt.text, false)?;
                language.place_images(&mut tokens, &prompt.placeholders, &chat.images.decoded)?;
                tokens
            }
        };
        require!(tokens.len() <= room, "prompt", "the text has more than {} tokens", limits::CONVERTED_TOKENS);
        room -= tokens.len();
        Ok(tokens)
    };
    inputs.into_iter().map(each).collect()
}

pub fn detokenize(
    param: &str,
    lists: &[Vec<u32>],
    keeps_special_tokens: bool,
    model: &ChosenModel,
) -> Result<Vec<String>, Error> {
    let count = lists.iter().map(Vec::len).sum::<usize>();
    let most = limits::CONVERTED_TOKENS;
    let mut room = limits::BODY_BYTES;
    require!(count <= most, param, "{param} has {count} tokens, and the limit is {most}");
    let each = |tokens: &Vec<u32>| {
        check_tokens(param, tokens, model.language.vocabulary())?;
        let too_long = || Error::invalid(param, format!("the text would be over {} MiB", limits::BODY_BYTES >> 20));
        model
            .language
            .decode(tokens, keeps_special_tokens, room)
            .inspect(|text| room = room.saturating_sub(text.len()))
            .ok_or_else(too_long)
    };
    lists.iter().map(each).collect()
}
