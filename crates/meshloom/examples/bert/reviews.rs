//! A toy data set. A language model wrote these sentences for this example, and they are
//! model-labelled.

pub(crate) struct Reviews {
    pub(crate) negative: &'static [&'static str],
    pub(crate) positive: &'static [&'static str],
}

pub(crate) const TRAINING: Reviews = Reviews {
    negative: &[
        "The soup was cold and tasted of nothing.",
        "A dull story, badly told.",
        "It broke on the second day.",
        "The staff were rude and the room was dirty.",
        "I regret buying it.",
        "Two hours of my life wasted.",
        "The battery is terrible and the screen is worse.",
        "Awful service.",
        "The bread was stale and overpriced.",
        "I could not finish this boring book.",
        "The bed was so bad that nobody slept.",
        "A clumsy and annoying app.",
        "We will never come back.",
        "The acting is painful to watch.",
        "Cheap plastic that smells horrible.",
        "What a disappointment.",
    ],
    positive: &[
        "The soup was warm and full of flavour.",
        "A gripping story, beautifully told.",
        "It still works perfectly after a year.",
        "The staff were kind and the room was spotless.",
        "I am glad that I bought it.",
        "Two hours of pure joy.",
        "The battery is great and the screen is even better.",
        "Excellent service.",
        "The bread was fresh and delicious.",
        "I could not put this wonderful book down.",
        "The bed was so comfortable that we overslept.",
        "A smooth and helpful app.",
        "We cannot wait to come back.",
        "The acting is a pleasure to watch.",
        "Solid wood that looks lovely.",
        "What a delight.",
    ],
};

pub(crate) const HELD_OUT: Reviews = Reviews {
    negative: &[
        "The coffee was bitter and the cups were filthy.",
        "A tedious, lifeless film.",
        "These shoes fell apart within a week.",
        "I hated every minute of the tour.",
    ],
    positive: &[
        "The coffee was superb and the cakes were heavenly.",
        "A charming, clever film.",
        "These shoes are the best that I have owned.",
        "I loved every minute of the tour.",
    ],
};
