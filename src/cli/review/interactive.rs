//! The questions of `apply --interactive`.

use std::io;

use super::style;
use crate::cli::console;
use crate::error::{Code, Error, Result};
use crate::workspace::{Offer, Review, Taken};

/// Nothing is written until every answer is in.
pub async fn choose(review: &mut Review<'_>) -> Result<()> {
    if !console::is_attended() {
        return Err(Error::usage(
            "`--interactive` needs a person at a terminal",
            "name the files instead: `agentnode apply -- PATH`",
        ));
    }
    let taken = ask_about_each(review).await?;
    review.keep(taken);
    Ok(())
}

async fn ask_about_each(review: &Review<'_>) -> Result<Taken> {
    let offers = review.offers();
    let total = offers.len();
    let mut taken = Taken::default();
    // Set by an answer that stands for all that follows.
    let mut for_the_rest = None;
    for (place, offer) in offers.enumerate() {
        let offer = offer?;
        let mut for_this_file = None;
        let mut answers = Vec::new();
        for piece in 0..offer.pieces() {
            if let Some(answer) = for_the_rest.or(for_this_file) {
                answers.push(answer);
                continue;
            }
            offer.write_piece(piece, style(), &mut io::stdout())?;
            let question = question(&offer, piece, &format!("{} of {total}", place + 1));
            let key = console::ask(&question).await.chars().next();
            match key {
                Some('a') => for_the_rest = Some(true),
                Some('d') => for_the_rest = Some(false),
                Some('f') => for_this_file = Some(true),
                Some('s') => for_this_file = Some(false),
                Some('q') => return Err(Error::new(Code::Interrupted, "nothing was applied")),
                _ => {}
            }
            answers.push(matches!(key, Some('y' | 'a' | 'f')));
        }
        taken.add(&offer, &answers);
        if for_the_rest == Some(false) {
            break;
        }
    }
    Ok(taken)
}

fn question(offer: &Offer<'_>, piece: usize, place: &str) -> String {
    const FOR_ALL: &str = "[a]ll the rest, [d]one, [q]uit";
    let name = offer.name();
    match offer.pieces() {
        1 => format!("Apply {name} ({place})? [y]es, [n]o, {FOR_ALL}"),
        pieces => format!(
            "Apply hunk {}/{pieces} of {name} ({place})? [y]es, [n]o, rest of [f]ile, [s]kip rest of file, {FOR_ALL}",
            piece + 1
        ),
    }
}
